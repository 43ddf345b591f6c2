// Whose each file is, and which of the precompiled ones the source has included so far.
#pragma once

#include "daemon/compile/bindings_job.hpp"
#include "daemon/worker/bindings/header_index.hpp"

namespace opkiln::daemon {

class SourceScope {
 public:
  SourceScope(const BindingsJob& job, const HeaderIndex& index, clang::SourceManager& sources);

  // Returns the precompiled files that this adds.
  std::vector<FileNumber> include(clang::FileEntryRef file);
  const Words& files_read() const { return m_files_read; }

  bool is_users(clang::FileID file) { return facts_of(file).is_users; }
  bool is_users(clang::SourceLocation place) { return facts_at(place).is_users; }
  bool is_spelled_by_user(clang::SourceLocation place) {
    return is_users(m_sources.getSpellingLoc(place));
  }

  // Whether g++ would have read it by now.
  bool is_visible(clang::SourceLocation place);
  bool is_visible(const clang::Decl& declaration);

  // The first reason stays. No object is made then.
  void refuse(clang::SourceLocation place, const std::string& reason);
  const std::string& refusal() const { return m_refusal; }

 private:
  struct FileFacts {
    std::optional<FileNumber> number;
    bool is_users = false;
  };

  FileFacts facts_of(clang::FileID file);
  FileFacts facts_at(clang::SourceLocation place);

  const BindingsJob& m_job;
  const HeaderIndex& m_index;
  const clang::SourceManager& m_sources;
  llvm::DenseMap<const clang::FileEntry*, FileNumber> m_numbers;
  llvm::DenseMap<clang::FileID, FileFacts> m_facts;
  std::vector<bool> m_is_included;
  llvm::DenseSet<const clang::FileEntry*> m_others;
  Words m_files_read;
  std::string m_refusal;
};

}  // namespace opkiln::daemon

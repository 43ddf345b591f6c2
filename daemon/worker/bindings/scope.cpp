#include "daemon/worker/bindings/scope.hpp"

#include <clang/AST/DeclBase.h>

namespace opkiln::daemon {
namespace {

size_t nearest_folder_size(const Words& folders, const std::string& path) {
  size_t size = 0;
  for (const std::string& folder : folders) {
    size = path.starts_with(folder + "/") ? std::max(size, folder.size()) : size;
  }
  return size;
}

}  // namespace

SourceScope::SourceScope(const BindingsJob& job, const HeaderIndex& index,
                         clang::SourceManager& sources)
    : m_job(job), m_index(index), m_sources(sources), m_is_included(index.files.size()) {
  for (size_t number = 0; number < index.files.size(); ++number) {
    if (const auto file = sources.getFileManager().getOptionalFileRef(index.files[number])) {
      m_numbers[&file->getFileEntry()] = number;
    }
  }
}

std::vector<FileNumber> SourceScope::include(clang::FileEntryRef file) {
  std::vector<FileNumber> added;
  const auto add = [&](FileNumber number) {
    if (!m_is_included[number]) {
      m_is_included[number] = true;
      added.push_back(number);
      m_files_read.push_back(m_index.files[number]);
    }
  };
  if (const auto known = m_numbers.find(&file.getFileEntry()); known != m_numbers.end()) {
    add(known->second);
  } else if (m_others.insert(&file.getFileEntry()).second) {
    m_files_read.push_back(file.getName().str());
  }
  for (size_t done = 0; done < added.size();) {
    std::ranges::for_each(m_index.includes[added[done++]], add);
  }
  return added;
}

SourceScope::FileFacts SourceScope::facts_of(clang::FileID file) {
  const auto [known, is_new] = m_facts.try_emplace(file);
  const auto entry = is_new ? m_sources.getFileEntryRefForID(file) : std::nullopt;
  if (entry) {
    const std::string path = entry->getName().str();
    if (const auto number = m_numbers.find(&entry->getFileEntry()); number != m_numbers.end()) {
      known->second.number = number->second;
    } else {
      known->second.is_users =
          file == m_sources.getMainFileID() ||
          (!path.starts_with(k_mounts) && nearest_folder_size(m_job.own_dirs, path) >=
                                              nearest_folder_size(m_job.library_dirs, path));
    }
  }
  return known->second;
}

SourceScope::FileFacts SourceScope::facts_at(clang::SourceLocation place) {
  return place.isValid() ? facts_of(m_sources.getFileID(m_sources.getExpansionLoc(place)))
                         : FileFacts{};
}

bool SourceScope::is_visible(clang::SourceLocation place) {
  const auto number = facts_at(place).number;
  return !number || m_is_included[*number];
}

bool SourceScope::is_visible(const clang::Decl& declaration) {
  return is_visible(declaration.getLocation()) ||
         llvm::any_of(declaration.redecls(), [&](const clang::Decl* other) {
           return !other->isImplicit() && is_visible(other->getLocation());
         });
}

void SourceScope::refuse(clang::SourceLocation place, const std::string& reason) {
  if (m_refusal.empty()) {
    m_refusal = m_sources.getExpansionLoc(place).printToString(m_sources) + ": " + reason;
  }
}

}  // namespace opkiln::daemon

// Compiles the .cu files of one link in groups, so that torch's headers are read once for each.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/recipes/command/placeholder.hpp"
#include "daemon/recipes/merge/merged_source.hpp"
#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

using Placeholders = std::vector<const Placeholder*>;

struct MergedObject {
  Placeholders members;  // In the order of the link.
  std::string path;
  std::string messages;
  std::shared_ptr<const MergedSource> source;
};

// Files with the same flags.
class MergeableFiles {
 public:
  // Preprocesses them, unless there is no prospect of a group.
  MergeableFiles(Builder& builder, const Session& link, Placeholders files);

  // The groups that the cache has, and then as many new ones as there are cores, or as conflicts
  // make necessary. None has just one file.
  std::vector<SourceFiles> choose_groups();

  // Leaves out the files that stand in the way, and may thus give nothing. For many threads.
  std::optional<MergedObject> compile(SourceFiles group);

  // For later builds, once the link has found no fault with it.
  void remember(const SourceFiles& group);

  Placeholders placeholders_of(const SourceFiles& group) const;
  const SourceFile* file_of(const std::string& placeholder_path) const;  // May be null.
  void note_apart(const std::string& source, std::string_view why) const;

 private:
  struct Attempt {
    std::optional<MergedObject> object;
    Faults faults;
    bool has_compiled = false;
  };

  CommandLine line_for(const std::string& source) const;
  std::vector<Pass> preprocess(const CommandLine& line);
  std::string spelled(const std::string& file) const;
  RequestKey key_of_groups_led_by(const Placeholder& leader) const;
  std::vector<SourceFiles> cached_groups(SourceFiles& remaining);
  std::vector<SourceFiles> new_groups(const SourceFiles& files) const;
  Attempt attempt(const SourceFiles& group, bool may_compile);
  SourceFiles blamed_by(const std::string& messages, const SourceFiles& group) const;
  Faults changed_members(const SourceFiles& group) const;

  Builder& m_builder;
  Placeholders m_placeholders;
  Session m_session;
  std::string m_folder;  // For merged sources and their objects.
  std::string m_root;
  CudaInstall m_nvcc;
  size_t m_cores;
  HeaderTexts m_header_texts;
  std::vector<std::unique_ptr<SourceFile>> m_files;  // Null for one that cannot be merged.
  std::vector<Words> m_earlier_groups;
  std::map<SourceFiles, MergedObject> m_cached;
};

// The sets among these that have torch's headers and equal flags, of two files or more.
std::vector<Placeholders> sets_of_equal_flags(const std::vector<Placeholder>& placeholders);

}  // namespace opkiln::daemon

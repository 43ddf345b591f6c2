#include "daemon/compile/precompiled.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>
#include <set>

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "cache/local/folder.hpp"
#include "cache/local/unpacked.hpp"
#include "daemon/compile/judge.hpp"

namespace opkiln::daemon {
namespace {

constexpr std::string_view k_heavy_headers[] = {"torch/extension.h", "torch/torch.h", "torch/all.h",
                                                "torch/script.h"};
constexpr std::uint64_t k_precompiled_bytes = std::uint64_t{800} << 20;  // About, from g++.
constexpr size_t k_min_extensions = 3;

// Steps over blanks and comments, up to anything that a spliced line could have altered.
void skip_comments(std::string_view& text) {
  while (true) {
    text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t\r\n")));
    const std::string_view closer = text.starts_with("/*") ? "*/" : "\n";
    const size_t end = text.find(closer, 2);
    if ((!text.starts_with("/*") && !text.starts_with("//")) || end == text.npos) {
      return;
    }
    const std::string_view comment = text.substr(0, end + closer.size());
    for (size_t at = comment.find('\\'); at != text.npos; at = comment.find('\\', at + 1)) {
      if (comment[comment.find_first_not_of(" \t\r", at + 1)] == '\n') {
        return;
      }
    }
    text.remove_prefix(comment.size());
  }
}

// The header that a source starts with, if it is one of torch's heavy ones. Only the C++ library's
// may come before it, which mean the same in any order. They are added to `before`.
std::string leading_torch_header(std::string_view text, Words& before) {
  constexpr std::string_view k_include = "#include <";
  text = without_byte_order_mark(text);
  while (skip_comments(text), text.starts_with(k_include)) {
    text.remove_prefix(k_include.size());
    const std::string_view name = text.substr(0, text.find('>'));
    if (std::ranges::count(k_heavy_headers, name) > 0) {
      return std::string(name);
    }
    if (name.find_first_not_of("abcdefghijklmnopqrstuvwxyz_") != name.npos) {
      break;
    }
    before.emplace_back(name);
    text.remove_prefix(std::min(text.size(), name.size() + 1));
  }
  return "";
}

bool is_among(const Roots& roots, const Root& root) {
  return std::ranges::any_of(
      roots, [&](const Root& other) { return other.path == root.path && other.role == root.role; });
}

bool any_exists(const Roots& roots, const std::string& name) {
  return std::ranges::any_of(
      roots, [&](const Root& root) { return access((root.prefix() + name).c_str(), F_OK) == 0; });
}

// Whether `roots` hold something by a name that was looked for without them.
bool would_shadow(const Roots& roots, const cache::Record& record) {
  std::set<std::string> absent_folders;
  return std::ranges::any_of(decode_inputs(record.inputs), [&](const Input& input) {
    const std::string folder = input.place.name.substr(0, input.place.name.find('/'));
    if (input.place.root == RootedPath::k_absolute || absent_folders.contains(folder)) {
      return false;
    }
    if (!any_exists(roots, folder)) {
      absent_folders.insert(folder);
    }
    return any_exists(roots, input.place.name);
  });
}

// Names are never used twice, so a file of the right name and size is the one that was built.
std::string describe_file(const std::string& path) {
  return fmt::format("{}\n{}", name_of(path), file_stamp(path).value_or(FileStamp{}).size);
}

std::string file_of(const Session& session, const cache::Record& record) {
  return cache::precompiled_dir(session.settings.cache_dir) + "/" +
         rest_of_line(record.details, "");
}

// It is built without the extension's name and folders, and so serves other extensions. A compiler
// refuses it if a header has so much as mentioned that name's macro. CUDA's folders, which follow
// Python's, count as the extension's own, so that those with and without it share a header.
CompileUnit header_unit_for(const CompileUnit& unit, const std::string& header) {
  CompileUnit result{UnitKind::header,
                     "torch's headers",
                     unit.toolchain,
                     {.sources = {{{.name = "/torch.h"}, fmt::format("#include <{}>\n", header)}},
                      .options = unit.set.options},
                     unit.flags};
  std::ranges::copy_if(unit.set.roots, std::back_inserter(result.set.roots), &Root::skips_prescan);
  std::erase_if(result.set.options.defines, [](const std::string& define) {
    return define.starts_with("-DTORCH_EXTENSION_NAME=");
  });
  std::erase_if(result.toolchain.roots, [&](const Root& root) {
    return root.role != Root::toolchain && root.path != unit.toolchain.roots[0].path;
  });
  result.toolchain.fingerprint = result.toolchain.probed;
  if (unit.toolchain.is_clang) {
    append(result.flags, {"-Xclang", "-fno-pch-timestamp"});
  }
  return result;
}

Built precompile(const Session& session, CompileUnit unit) {
  const ScratchDir scratch(session.caller);
  const std::string& store = session.settings.cache_dir;
  cache::trim_unpacked_files(store, session.settings.max_size / 2 - k_precompiled_bytes);
  unit.output = cache::precompiled_dir(store) + "/" + name_of(scratch.path()) + ".gch";
  try {
    Built built = run_unit(session, unit, scratch);
    built.record.details = describe_file(unit.output);
    return built;
  } catch (const std::exception&) {
    unlink(unit.output.c_str());
    throw;
  }
}

BuildRequest header_request(const Session& session, const CompileUnit& unit, RequestKey key) {
  const SourceSet searched{unit.set.sources, unit.all_roots(), unit.set.options};
  key.add_all("", searched.key("pch"));
  key.add_content("folders", cache::Digest::of(searched.folders()));
  const auto judge_file = [session, unit](const cache::Record& record) {
    return describe_file(file_of(session, record)) == record.details
               ? judge(session, record, Expectation::of(unit))
               : Verdict::other_headers("its file is gone");
  };
  return {.key = key,
          .op = "torch",
          .kind = "pch",
          .variant = split(unit.set.sources[0].text, "<>").at(1),
          .expected_memory = k_torch_compile_bytes,
          .judge = judge_file,
          .build = [unit](const Session& shared) { return precompile(shared, unit); }};
}

// A header takes longer to make than one compile saves. So it pays only once a source is compiled
// again, which is how editing looks, or once several extensions have wanted it. A small file
// counts those that did without.
bool is_worth_precompiling(const Session& session, const BuildRequest& request,
                           const std::string& source_of_extension) {
  const std::string folder = cache::precompiled_dir(session.settings.cache_dir);
  cache::make_private_folder(folder);
  File file(folder + "/" + request.key.digest().hex() + ".wanted", O_RDWR | O_CREAT | O_APPEND);
  const Words earlier = split(file.read(file.size()), "\n");
  std::set<std::string> extensions;
  for (const std::string& line : earlier + Words{source_of_extension}) {
    extensions.insert(line.substr(line.rfind(' ')));
  }
  if (std::ranges::count(earlier, source_of_extension) > 0 ||
      extensions.size() >= k_min_extensions) {
    return true;
  }
  file.write(source_of_extension + "\n");
  return false;
}

struct Precompiled {
  std::shared_ptr<const cache::Record> record;
  Roots roots;
};

std::optional<Precompiled> find_header(Builder& builder, const Session& session,
                                       const CompileUnit& unit, const std::string& header,
                                       const Words& before, const RequestKey& key) try {
  const CompileUnit header_unit = header_unit_for(unit, header);
  const Roots roots = header_unit.all_roots();
  Roots others = unit.all_roots();
  std::erase_if(
      others, [&](const Root& root) { return root.role == Root::source || is_among(roots, root); });
  if (std::ranges::any_of(before + Words{header},
                          [&](auto& name) { return any_exists(others, name); })) {
    return std::nullopt;
  }
  cache::require_private(session.settings.cache_dir);
  const BuildRequest request = header_request(session, header_unit, key);
  const auto hit = builder.find(session, request, cache::Lookup::local);
  if (!hit && is_worth_precompiling(session, request, unit.name)) {
    builder.build_in_background(session, request);
  }
  return hit && !would_shadow(others, *hit->record) ? std::optional(Precompiled{hit->record, roots})
                                                    : std::nullopt;
} catch (const std::system_error&) {
  return std::nullopt;  // The store cannot be written.
} catch (const Error&) {
  return std::nullopt;  // It is not ours alone.
}

// Should the file have gone by now, the flag includes the header itself.
Built run_after(const Session& session, CompileUnit unit, const std::string& header,
                const Precompiled& found) {
  const ScratchDir scratch(session.caller);
  const std::string path = file_of(session, *found.record);
  utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  write_file(scratch / "torch.h", fmt::format("#include <{}>\n", header));
  std::filesystem::create_symlink(path, scratch / "torch.h.gch");
  unit.precompiled = scratch / "torch.h";
  for (const Input& input : decode_inputs(found.record->inputs)) {
    append(unit.other_inputs,
           Words(input.state == Input::file ? 1 : 0, input.place.path(found.roots)));
  }
  Built built = run_unit(session, unit, scratch);
  if (first_change(found.record->inputs, found.roots)) {
    built.uncacheable.mark_input_changed("one of torch's headers changed");
  }
  return built;
}

// A compiler that crashes, or fails with no source at all, cannot use the header.
bool is_headers_fault(const Session& session, CompileUnit unit, const std::string& header,
                      const Precompiled& found, const CompileError& error) try {
  unit.set.sources[0].text.clear();
  unit.hides_warnings = true;
  return error.status != 1 || run_after(session, unit, header, found).artifact.empty();
} catch (const CompileError&) {
  return true;
}

}  // namespace

Built run_after_torch_header(Builder& builder, const Session& session, const CompileUnit& unit,
                             const RequestKey& key) {
  Words before;
  const std::string header = leading_torch_header(unit.set.sources[0].text, before);
  // A prewarmed store is often part of an image, where it would be dead weight.
  const bool may_have_one = session.purpose == Purpose::serve && !session.remote_resources &&
                            !header.empty() && unit.set.options.forced_includes.empty() &&
                            unit.set.options.unaccounted.empty() &&
                            session.settings.max_size / 2 >= k_precompiled_bytes;
  if (const auto found =
          may_have_one ? find_header(builder, session, unit, header, before, key) : std::nullopt) {
    try {
      return run_after(session, unit, header, *found);
    } catch (const CompileError& error) {
      if (!is_headers_fault(session, unit, header, *found, error)) {
        throw;
      }
      unlink(file_of(session, *found->record).c_str());
    }
  }
  return run_unit(session, unit, ScratchDir(session.caller));
}

}  // namespace opkiln::daemon

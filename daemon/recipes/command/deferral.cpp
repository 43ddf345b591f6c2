#include "daemon/recipes/command/deferral.hpp"

#include <filesystem>
#include <set>

#include "base/elf.hpp"
#include "base/file.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/launchers.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/recipes/command/journal.hpp"
#include "daemon/recipes/command/link_options.hpp"
#include "daemon/recipes/command/source_scan.hpp"
#include "daemon/toolchain/toolchain.hpp"

namespace opkiln::daemon {
namespace {

// The name of the folder that the package will have.
constexpr const char* k_lazy_variable = "_OPKILN_LAZY";
constexpr size_t k_most_named_obstacles = 3;

bool contains_any(std::string_view text, const Words& parts) {
  return std::ranges::any_of(parts, [&](const std::string& part) { return contains(text, part); });
}

// Its builder replays it on any node, with these variables in place of the job's.
nlohmann::json describe_command(const Words& words, const client::Caller& caller) {
  nlohmann::json variables = nlohmann::json::object();
  for (const auto& [name, value] : caller.environment) {
    if (is_replayed(name)) {
      variables[name] = value;
    }
  }
  return {{"words", words}, {"directory", caller.directory}, {"variables", variables}};
}

class Deferral {
 public:
  Deferral(const Session& session, PendingLink& link, std::string package_folder)
      : m_session(session),
        m_link(link),
        m_package_folder(std::move(package_folder)),
        m_folder(placeholder_folder(session.caller) + "/deferrals"),
        m_id(unique_token().substr(0, 12)) {}

  void carry_out() {
    m_runtime = require_plain_link(m_link.command, m_session.caller.directory);
    m_sources = scan_sources(m_session, m_link.placeholders);
    refuse_shared_kernels();
    // What a file compiled now hides may rule out another.
    for (drop_refused(); !m_sources.empty(); drop_refused()) {
      if (!m_link.compile([this](const Placeholder& each) { return !is_deferred(each.path); })) {
        return;
      }
      if (!refuse_users_of_hidden_symbols() && !refuse_second_definitions()) {
        link_with_stubs();
        return;
      }
    }
  }

 private:
  bool is_deferred(const std::string& word) const {
    return std::ranges::any_of(m_sources, [&](auto& it) { return it.placeholder.path == word; });
  }

  // No stub can stand for a kernel, whose address is its identity.
  void refuse_shared_kernels() {
    std::set<std::string> wanted;
    for (const ScannedSource& source : m_sources) {
      wanted.insert(source.found.foreign_kernels.begin(), source.found.foreign_kernels.end());
    }
    for (ScannedSource& source : m_sources) {
      Definitions& found = source.found;
      const auto is_wanted = [&](const std::string& name) { return wanted.contains(name); };
      if (const auto shared = std::ranges::find_if(found.kernels, is_wanted);
          found.obstacle.empty() && shared != found.kernels.end()) {
        found.obstacle = "another file declares its kernel " + *shared;
      } else if (found.obstacle.empty() && !found.foreign_kernels.empty()) {
        found.obstacle = "it declares another file's kernel " + found.foreign_kernels[0];
      } else if (found.obstacle.empty() && found.functions.empty()) {
        found.obstacle = "it defines no function for other files";
      }
    }
  }

  void drop_refused() {
    std::erase_if(m_sources, [this](const ScannedSource& source) {
      if (source.found.obstacle.empty()) {
        return false;
      }
      const std::string notice = fmt::format(
          "{} is compiled now: {}", name_of(source.placeholder.source), source.found.obstacle);
      m_session.trace("{}", notice);
      if (++m_refused <= k_most_named_obstacles) {
        write_event(journal_of(m_session.caller), {{"notice", notice}});
      }
      return true;
    });
  }

  // Without its output, and with its objects' whole paths.
  Words link_words() const {
    Words words{m_link.command[0]};
    const Words arguments(m_link.command.begin() + 1, m_link.command.end());
    for (const Flag& flag : parse_flags(arguments, Dialect::gnu)) {
      const bool is_file = flag.effect == Effect::operand;
      append(words, flag.name == "-o" ? Words{}
                    : is_file         ? Words{absolute(flag.words[0], m_session.caller.directory)}
                                      : flag.words);
    }
    return words;
  }

  Words compiled_objects() const {
    Words objects = link_words();
    std::erase_if(objects, [this](auto& word) {
      return !word.starts_with('/') || !word.ends_with(".o") || is_deferred(word);
    });
    return objects;
  }

  // The build's own that the link names by their paths, as CMake does. They end with the build.
  Words built_libraries() const {
    const Environment& environment = m_session.caller.environment;
    return filtered(link_words(), [&](const std::string& word) {
      const auto is_under = [&](const char* name) {
        const std::optional<std::string> folder = variable(environment, name);
        return folder && word.starts_with(*folder + "/");
      };
      return contains(name_of(word) + ".", ".so.") && !contains(word, "/site-packages/") &&
             (is_under(client::k_package_root_variable) || is_under("TMPDIR"));
    });
  }

  // An ordinary link would share them among its files. Gives whether it has refused any file.
  bool refuse_users_of_hidden_symbols() {
    std::set<std::string> hidden;
    for (const std::string& object : compiled_objects()) {
      read_symbols(client::read_output(object),
                   [&](const Elf64_Sym& symbol, const std::string& name) {
                     if (ELF64_ST_VISIBILITY(symbol.st_other) == STV_DEFAULT) {
                       return;
                     }
                     hidden.insert(name);
                     // These libraries mean each binary to have a copy of its own.
                     const bool is_meant = contains_any(
                         name, {"pybind11", "3cub", "6thrust", "4cuda", "nvtx", "Nvtx", "DW.ref."});
                     const int type = ELF64_ST_TYPE(symbol.st_info);
                     if ((type == STT_OBJECT || type == STT_TLS) && !is_meant &&
                         !name.starts_with("_ZT") && ELF64_ST_BIND(symbol.st_info) != STB_GLOBAL &&
                         ELF64_ST_BIND(symbol.st_info) != STB_LOCAL) {
                       fail("{} hides the inline variable {}", name_of(object), name);
                     }
                   });
    }
    bool has_refused = false;
    for (ScannedSource& source : m_sources) {
      for (const std::string& name : source.found.imports + source.found.functions) {
        if (hidden.contains(name)) {
          source.found.obstacle = "another file hides " + name;
          has_refused = true;
        }
      }
    }
    return has_refused;
  }

  // The linker chooses between a weak definition and another, and a stub would change its choice.
  bool refuse_second_definitions() {
    std::multiset<std::string> defined;
    for (const std::string& object : compiled_objects()) {
      read_symbols(
          client::read_output(object), [&](const Elf64_Sym& symbol, const std::string& name) {
            if (symbol.st_shndx != SHN_UNDEF && ELF64_ST_BIND(symbol.st_info) != STB_LOCAL) {
              defined.insert(name);
            }
          });
    }
    for (const ScannedSource& source : m_sources) {
      const std::set<std::string> own(source.found.functions.begin(), source.found.functions.end());
      defined.insert(own.begin(), own.end());
    }
    bool has_refused = false;
    for (ScannedSource& source : m_sources) {
      for (const std::string& name : source.found.functions) {
        if (defined.count(name) > 1) {
          source.found.obstacle = "another file also defines " + name;
          has_refused = true;
        }
      }
    }
    return has_refused;
  }

  std::string name_of_file(size_t index) const { return fmt::format("{}-{}", m_id, index); }
  std::string trial_library() const { return fmt::format("{}/{}.so", m_folder, m_id); }

  std::string forwarders_text(bool is_for_library) const {
    std::string text = "#include \"forwarder.inc\"\n";
    for (const std::string& function : m_runtime.functions) {
      const std::string exported = fmt::format("opkiln_{}_{}", m_id, function);
      text += is_for_library ? fmt::format("lazy_forwarder {}, {}\n", exported, function)
                             : fmt::format("lazy_forwarder {}, {}, hidden\n", function, exported);
    }
    return text;
  }

  std::string stubs_text() const {
    std::set<std::string> targets;
    std::set<std::string> defined;
    std::string files;
    for (size_t index = 0; index < m_sources.size(); ++index) {
      targets.insert(m_sources[index].targets.begin(), m_sources[index].targets.end());
      files += fmt::format("lazy_file \"{}\"\n", name_of_file(index));
      for (const std::string& symbol : m_sources[index].found.functions) {
        files += defined.insert(symbol).second ? fmt::format("lazy_function {}\n", symbol) : "";
      }
    }
    return fmt::format("#include \"trampoline.inc\"\nlazy_library \"{}\", \"{} \"\n{}",
                       m_package_folder, join({targets.begin(), targets.end()}, " "), files);
  }

  void run_tool(const Words& words, const std::string& action) const {
    Environment environment = m_session.caller.environment;
    environment[client::k_inside_variable] = "1";
    check_outcome(m_session.run({.arguments = words,
                                 .environment = environment,
                                 .directory = m_session.caller.directory}),
                  action);
  }

  static std::string shipped_folder() {
    return client::installation().prefix + "/share/opkiln/lazy";
  }

  std::string assemble(const std::string& name, const std::string& text) const {
    const std::string source = m_link.new_file(name + ".S");
    const std::string object = m_link.new_file(name + ".o");
    write_file(source, text);
    run_tool({m_link.command[0], "-I" + shipped_folder(), "-c", source, "-o", object},
             "make its stubs");
    return object;
  }

  Words compile_stubs() const {
    const Words objects{assemble("stubs", forwarders_text(true) + stubs_text()),
                        m_link.new_file("runtime.o")};
    run_tool({m_link.command[0], "-std=c++14", "-O1", "-fPIC", "-fvisibility=hidden", "-c",
              shipped_folder() + "/runtime.cpp", "-o", objects[1]},
             "make its stubs");
    return objects + (m_runtime.archive.empty() ? Words{} : Words{m_runtime.archive});
  }

  // The deferred files will need libraries that the others do not.
  Words with_stubs(Words words, const Words& stubs) const {
    std::erase_if(words, [this](const std::string& word) { return is_deferred(word); });
    std::ranges::for_each(words,
                          [](auto& word) { replace_all(word, "--as-needed", "--no-as-needed"); });
    // They find it by its soname. The project's own comes later, and so wins.
    words.insert(words.begin() + 1, {"-Wl,--no-as-needed", "-Wl,-soname,opkiln-lazy-" + m_id});
    return words + stubs + Words{"-lstdc++", "-ldl"};
  }

  void keep_copy(const std::string& path) const {
    namespace fs = std::filesystem;
    if (real_path(fs::path(path).lexically_normal()) != real_path(path)) {
      fail("the path {} leaves a symbolic link by \"..\"", path);
    }
    // Another link of this build may be copying the same header.
    const std::string copy = m_folder + "/files" + path;
    if (!is_present(copy)) {
      const std::string draft = m_link.new_file("copy");
      fs::create_directories(parent_of(copy));
      fs::copy_file(path, draft);
      fs::rename(draft, copy);
    }
  }

  void write_description() const {
    const Words objects = compiled_objects();
    const Words forwarders =
        m_runtime.archive.empty() ? Words{} : Words{assemble("imports", forwarders_text(false))};
    std::set<std::string> inputs(objects.begin(), objects.end());
    std::set<std::string> folders{m_session.caller.directory};
    std::set<std::string> outside;
    std::ranges::transform(objects, std::inserter(folders, folders.end()), parent_of);
    nlohmann::json files = nlohmann::json::array();
    for (const auto& [placeholder, found, targets] : m_sources) {
      const client::Caller& caller = placeholder.caller;
      const CommandLine line = read_command_line(
          expand_response_files(placeholder.command, Dialect::nvcc, caller.directory), caller);
      files.push_back(
          {{"name", name_of_file(files.size())},
           {"source", placeholder.source},
           {"functions", found.functions},
           {"object", placeholder.path},
           {"compile", describe_command(Words{placeholder.command[0]} + line.arguments, caller)}});
      inputs.insert(found.files_read.begin(), found.files_read.end());
      folders.insert(caller.directory);
      std::ranges::transform(placeholder.roots, std::inserter(folders, folders.end()), &Root::path);
    }
    for (const std::string& path : inputs) {
      keep_copy(path);
      if (std::ranges::count(objects, path) == 0) {
        outside.insert(real_path(parent_of(path)));
      }
    }
    std::ranges::for_each(forwarders + built_libraries(),
                          [this](const std::string& path) { keep_copy(path); });
    for (const std::string& folder : folders) {
      std::filesystem::create_directories(m_folder + "/files" + folder);
    }
    const nlohmann::json link{
        {"soname", dynamic_strings(client::read_output(trial_library()), DT_SONAME).at(0)},
        {"forwarders", forwarders},
        {"link", describe_command(link_words(), m_session.caller)},
        {"objects", objects},
        {"files", files},
        {"folders", folders},
        {"read from", outside}};
    write_file(fmt::format("{}/{}.json", m_folder, m_id), link.dump());
  }

  // The link itself changes only once a trial of it has succeeded.
  void link_with_stubs() {
    std::filesystem::create_directories(m_folder);
    const Words stubs = compile_stubs();
    run_tool(with_stubs(link_words(), stubs) + Words{"-o", trial_library()}, "link it with stubs");
    write_description();
    m_link.leave_out([this](const Placeholder& each) { return is_deferred(each.path); });
    m_link.command = with_stubs(m_link.command, stubs);
  }

  const Session& m_session;
  PendingLink& m_link;
  std::string m_package_folder;
  std::string m_folder;
  std::string m_id;
  StaticRuntime m_runtime;
  std::vector<ScannedSource> m_sources;  // Those that are to be deferred, as far as is known.
  size_t m_refused = 0;
};

}  // namespace

bool is_replayed(std::string_view name) {
  const bool is_of_user = name == "HOME" || name.starts_with("LANG") || name.starts_with("LC_");
  return (is_read_by_compilers(name) && !is_of_user) || name.starts_with("NVCC_") ||
         name == client::k_gpus_variable || name == client::k_package_variable ||
         name == client::k_package_root_variable;
}

void defer_files(const Session& session, PendingLink& link) {
  const auto folder = variable(session.caller.environment, k_lazy_variable);
  if (!folder || !link.makes_shared_library() ||
      std::ranges::none_of(link.placeholders, &Placeholder::is_cuda)) {
    return;
  }
  try {
    Deferral(session, link, *folder).carry_out();
  } catch (const Abandoned&) {
    throw;
  } catch (const std::exception& error) {
    const std::string library =
        value_of(parse_flags(link.command, dialect_of(link.command[0])), "-o");
    write_event(
        journal_of(session.caller),
        {{"notice", fmt::format("all of {} is compiled now: {}", name_of(library), error.what())}});
  }
}

}  // namespace opkiln::daemon

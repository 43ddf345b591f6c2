#include "daemon/recipes/command/placeholder.hpp"

#include <set>

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/inputs/tracker.hpp"
#include "daemon/recipes/command/journal.hpp"
#include "daemon/recipes/command/package.hpp"
#include "daemon/toolchain/options.hpp"

namespace opkiln::daemon {
namespace {

// A linker that is given it takes it for a script.
constexpr std::string_view k_placeholder_text =
    "ASSERT(0, \"opkiln had put off this compile until the link. Delete this file.\")\n";

std::string counterpart(const std::string& placeholder, std::string_view folder) {
  return fmt::format("{}/{}/{}", parent_of(parent_of(placeholder)), folder, name_of(placeholder));
}

bool names_torchs_headers(const std::string& folder) { return contains(folder, "/torch/include"); }

// nvlink needs such objects, and often gets them from an archive.
bool has_relocatable_device_code(const CommandLine& line) {
  const std::vector<Flag> flags = parse_flags(line.arguments, line.dialect);
  return value_of(flags, "-rdc") == "true" || std::ranges::count(flags, "-dc", &Flag::name) > 0;
}

void survey(Placeholder& placeholder, const CommandLine& line) {
  const client::Caller& caller = placeholder.caller;
  CompileOptions options(line.dialect);
  options.add(line.options, caller.directory);
  if (!options.unaccounted.empty()) {
    fail("it has the option {}", options.unaccounted);  // The link could not compile it.
  }
  options.add_variable_roots(caller, line.language == "c");
  placeholder.roots = Roots{{parent_of(placeholder.source), Root::source}} + options.roots();
  for (Root& root : placeholder.roots) {
    root.skips_prescan = names_torchs_headers(root.path);
  }
  placeholder.made_ns = next_file_tick();  // A header that was just written is not a later one.
  const Source source{{0, name_of(placeholder.source)}, client::read_source(placeholder.source)};
  std::vector<Input> inputs =
      survey_includes(placeholder.roots, {source}, options.defines).inputs();
  inputs.push_back({source.place, Input::file, cache::Digest::of(source.text)});
  placeholder.inputs = tidy_inputs(encode_inputs(inputs));
}

}  // namespace

Session Placeholder::session_from(const Session& link) const {
  Session session = link;
  session.caller = caller;
  return session;
}

// Contents are compared where a file could be foreseen, and for the rest the clock is all there is.
void Placeholder::require_unchanged(const Words& files_read) const {
  std::set<std::optional<FileStamp>> foreseen;
  for (const Input& input : decode_inputs(inputs)) {
    foreseen.insert(input.state == Input::file ? file_stamp(input.place.path(roots))
                                               : std::nullopt);
  }
  const auto is_newer = [&](const std::string& file) {
    const std::string whole = absolute(file, caller.directory);
    const auto stamp = file_stamp(whole);
    return stamp && stamp->changed_ns >= made_ns && !foreseen.contains(stamp) &&
           !was_only_linked(whole, made_ns);
  };
  if (const std::optional<std::string> change = first_change(inputs, roots)) {
    fail("{} after the build asked for the object of {}", *change, name_of(source));
  }
  if (const auto newer = std::ranges::find_if(files_read, is_newer); newer != files_read.end()) {
    fail("header {} changed after the build asked for the object of {}", *newer, name_of(source));
  }
}

void Placeholder::mark(const char* state, std::string_view why) const {
  write_file(counterpart(path, state), why);
}

std::string placeholder_folder(const client::Caller& caller) {
  return variable(caller.environment, client::k_placeholders_variable).value_or("");
}

bool may_be_put_off(const CommandLine& line, const client::Caller& caller) {
  const std::string folder = placeholder_folder(caller);
  if (folder.empty() || !line.output.ends_with(".o") || has_relocatable_device_code(line) ||
      (line.language != "cu" && std::ranges::none_of(line.places, names_torchs_headers))) {
    return false;
  }
  const std::string source = absolute(line.source, caller.directory);
  return compiles_packages_source(line, caller) && is_present(folder + "/watched") &&
         !contains(head_of_file(folder + "/at-once", 16 << 20), "\n" + source + "\n");
}

client::CompileReply put_off(Placeholder asked, const CommandLine& line) {
  const std::string output = absolute(line.output, asked.caller.directory);
  asked.path = fmt::format("{}/watched/{}.o", placeholder_folder(asked.caller), unique_token());
  asked.caller.environment.erase(client::k_placeholders_variable);
  asked.source = absolute(line.source, asked.caller.directory);
  asked.is_cuda = line.language == "cu";
  survey(asked, line);

  const std::string draft = counterpart(asked.path, "drafts");
  write_file(counterpart(asked.path, "records"), pack(asked));
  write_file(draft, k_placeholder_text);
  unlink(output.c_str());
  if (symlink(asked.path.c_str(), output.c_str()) != 0 ||
      rename(draft.c_str(), asked.path.c_str()) != 0) {
    unlink(output.c_str());
    fail("{} cannot be a link", output);
  }
  write_event(journal_of(asked.caller),
              {{"placeholder", name_of(asked.path)}, {"source", asked.source}, {"object", output}});
  // The object dangles after this build, so no later one relies on these dependencies.
  client::CompileReply reply;
  if (const DepfileRequest& depfile = line.depfile; !depfile.path.empty()) {
    reply.files[depfile.path] = format_depfile(depfile.target, {line.source});
  }
  return reply;
}

std::optional<Placeholder> placeholder_named(const std::string& word,
                                             const client::Caller& caller) {
  const std::string path = real_path(absolute(word, caller.directory));
  if (path.empty() || parent_of(path) != placeholder_folder(caller) + "/watched" ||
      !is_present(counterpart(path, "records"))) {
    return std::nullopt;
  }
  return unpack<Placeholder>(client::read_output(counterpart(path, "records")));
}

}  // namespace opkiln::daemon

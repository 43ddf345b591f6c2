#include "daemon/recipes/command/jit_link.hpp"

#include "base/elf.hpp"
#include "base/file.hpp"
#include "client/protocol/launchers.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/compile/judge.hpp"
#include "daemon/recipes/command/jit_source.hpp"
#include "daemon/recipes/command/object.hpp"
#include "daemon/recipes/jit/absent_compilers.hpp"
#include "daemon/recipes/jit/usage.hpp"
#include "daemon/toolchain/libraries.hpp"

namespace opkiln::daemon {
namespace {

constexpr const char* k_note_ending = ".opkiln";

cache::Digest identity_of_operand(const std::string& path) {
  const auto bytes = cache::file_digest(path);
  if (!bytes) {
    fail("it cannot read {}", path);
  }
  const Words noted = split(head_of_file(path + k_note_ending, 256), " ");
  const bool is_current = noted.size() == 2 && noted[0] == bytes->hex();
  return is_current ? cache::Digest::from_hex(noted[1]).value_or(*bytes) : *bytes;
}

bool is_only_for_link(const Flag& flag) {
  return flag.effect == Effect::operand || flag.effect == Effect::library ||
         flag.effect == Effect::library_dir || flag.effect == Effect::for_linker ||
         flag.name == "-o" || flag.name == "-shared";
}

// Leaves their objects in their place.
client::CompileReply compile_sources(std::vector<Flag>& flags, const std::string& compiler,
                                     const ScratchDir& scratch, const CompileStep& compile) {
  const Words options = words_of(filtered(flags, std::not_fn(is_only_for_link)));
  client::CompileReply said;
  for (Flag& flag : flags) {
    if (flag.effect != Effect::operand || !client::is_source_name(flag.name)) {
      continue;
    }
    const std::string object = scratch / fmt::format("{}.o", &flag - flags.data());
    const client::CompileReply reply =
        compile(Words{compiler} + options + Words{"-c", flag.name, "-o", object});
    said.printed += reply.printed;
    said.messages += reply.messages;
    if (reply.status != 0) {
      said.status = reply.status;
      break;
    }
    for (const auto& [path, bytes] : reply.files) {
      write_file(path, bytes);
    }
    for (const auto& [path, stored] : reply.copies) {
      write_file(path, client::read_output(stored));
    }
    flag = {object, Effect::operand, std::nullopt, {object}};
  }
  return said;
}

// The toolkit's and the system's libraries go by name, and so does any shared one.
RequestKey key_of_link(const std::vector<Flag>& flags, const client::Caller& caller) {
  const auto whole = [&](const std::string& path) { return absolute(path, caller.directory); };
  RequestKey key("jit link");
  Words folders;
  for (const Flag& flag : flags) {
    if (flag.effect == Effect::library_dir && !contains(*flag.value, client::k_launcher_folders)) {
      folders.push_back(whole(*flag.value));
    }
  }
  Words words;
  for (const Flag& flag : flags) {
    const std::string library =
        flag.effect == Effect::library ? find_library(*flag.value, folders) : "";
    if (flag.effect == Effect::operand || (!library.empty() && !is_shared(library))) {
      words.push_back(fmt::format("input {}", words.size()));
      key.add_content(words.back(),
                      identity_of_operand(library.empty() ? whole(flag.name) : library));
    } else if (flag.effect != Effect::library_dir && flag.effect != Effect::include_dir &&
               flag.name != "-o" && flag.name != "-ccbin") {
      CompileOptions options;
      options.add(flag.words, caller.directory);
      if (!options.named_files.empty() || !options.linker_libraries.empty() ||
          flag.effect == Effect::response_file) {
        fail("its link has the option {}", join(flag.words, " "));
      }
      append(words, flag.words);
    }
  }
  key.add("flags", words);
  add_platform_to(key, caller);
  return key;
}

void keep_library(Builder& builder, const Session& session, const BuildRequest& request,
                  const std::string& compiler, const std::string& path) {
  Built built{.record = {.toolchain = name_of(compiler), .compiler = cache::Compiler::foreign},
              .artifact = client::read_output(path)};
  cache::Requirements& needs = built.record.requirements;
  needs = {.cpu_architecture = session.caller.cpu.architecture,
           .libraries = libraries_needed_by(built.artifact)};
  needs.glibc = glibc_needed(needs.libraries);
  request.complete(built, 0);
  builder.cache().keep(session.access, built.record, built.artifact);
  session.note_jit_record(built.record);
  keep_compilers_answers(builder, session, compiler);
}

}  // namespace

std::pair<std::string, std::string> note_for_link(const std::string& object,
                                                  const cache::Digest& bytes,
                                                  const cache::Digest& identity) {
  return {object + k_note_ending, bytes.hex() + " " + identity.hex()};
}

client::CompileReply link_for_jit(Builder& builder, const Session& session, const std::string& jit,
                                  const Words& command, const CompileStep& compile) {
  const client::Caller& caller = session.caller;
  std::vector<Flag> flags =
      parse_flags({command.begin() + 1, command.end()}, dialect_of(command[0]));
  const std::string output = value_of(flags, "-o");
  const ScratchDir scratch(caller);
  client::CompileReply reply = compile_sources(flags, command[0], scratch, compile);
  if (reply.status != 0) {
    return reply;
  }
  const BuildRequest request{
      .key = key_of_link(flags, caller),
      .op = jit,
      .kind = "link",
      .variant = name_of(output).starts_with('.') ? "library" : name_of(output),
      .is_copied = true,
      .judge = [&](const cache::Record& record) { return judge(session, record, {}); }};
  if (lacks_toolchain(command)) {
    cache::Entry library = obtain_without_toolchain(builder, session, request).entry;
    session.note_jit_record(*library.record);
    put_output(reply, output, std::move(library));
    return reply;
  }
  Command link{.arguments = Words{command[0]} + words_of(flags),
               .environment = caller.environment,
               .directory = caller.directory};
  link.environment[client::k_inside_variable] = "1";
  const Outcome outcome = session.run(link);
  reply.status = outcome.status;
  reply.messages += outcome.output;
  if (reply.status == 0) {
    keep_library(builder, session, request, command[0], absolute(output, caller.directory));
  }
  return reply;
}

}  // namespace opkiln::daemon

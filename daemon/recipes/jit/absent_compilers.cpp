#include "daemon/recipes/jit/absent_compilers.hpp"

#include "base/file.hpp"
#include "client/protocol/jits.hpp"
#include "client/protocol/launchers.hpp"
#include "daemon/build/scratch_dir.hpp"

namespace opkiln::daemon {
namespace {

struct CompilersAnswer {
  std::string printed;
  std::string messages;

  OPKILN_FIELDS(printed, messages)
};

using CompilersAnswers = std::map<std::string, CompilersAnswer>;

bool names_nvcc(const std::string& compiler) { return name_of(compiler).starts_with("nvcc"); }

BuildRequest request_for_answers(const Session& session, const std::string& compiler) {
  const std::string role = names_nvcc(compiler) ? "nvcc" : "c++";
  RequestKey key("compiler");
  key.add("role", role);
  add_platform_to(key, session.caller);
  return {.key = key, .op = role, .kind = "compiler", .judge = [](auto&) { return Verdict{0}; }};
}

CompilersAnswers ask_compiler(const Session& session, const std::string& compiler) {
  const ScratchDir scratch(session.caller);
  CompilersAnswers answers;
  for (const std::string& question :
       split(names_nvcc(compiler) ? "--version -V"
                                  : "--version -v -dumpmachine -dumpversion -dumpfullversion",
             " ")) {
    Command command{.arguments = {compiler, question},
                    .environment = session.caller.environment,
                    .directory = scratch.path(),
                    .printed = scratch / ("answer" + question)};
    command.environment["LC_ALL"] = "C";
    if (const Outcome outcome = session.run(command); outcome.status == 0) {
      answers[question] = {head_of_file(command.printed, 1 << 16), outcome.output};
    }
  }
  return answers;
}

// The one that this node has is the one that it was prewarmed with, so that comes first.
std::optional<cache::Record> record_of_answers(Builder& builder, const Session& session,
                                               const std::string& compiler) {
  const BuildRequest request = request_for_answers(session, compiler);
  const auto local =
      builder.cache().records_of_key(session.access, request.key.digest(), cache::Lookup::local);
  if (!local.empty()) {
    return local[0];
  }
  const auto fetched = builder.find(session, request, cache::Lookup::insistent);
  return fetched ? std::optional(*fetched->record) : std::nullopt;
}

}  // namespace

void add_platform_to(RequestKey& key, const client::Caller& caller) {
  key.add("architecture", caller.cpu.architecture);
  key.add("CUDA", variable(caller.environment, client::k_cuda_major_variable).value_or("none"));
}

void keep_compilers_answers(Builder& builder, const Session& session, const std::string& compiler) {
  static BoundedCache<std::string, bool> of_runs(256);
  const BuildRequest request = request_for_answers(session, compiler);
  const std::string run = variable(session.caller.environment, client::k_run_variable).value_or("");
  if (run.empty() || of_runs.find(run + compiler)) {
    return;
  }
  Built built{.record = {.toolchain = name_of(compiler), .compiler = cache::Compiler::foreign},
              .artifact = pack(ask_compiler(session, compiler))};
  request.complete(built, 0);
  built.record.details = built.artifact;
  built.record.fingerprint = built.record.artifact;
  builder.cache().keep(session.access, built.record, built.artifact);
  session.note_jit_record(built.record);
  of_runs.put(run + compiler, true);
}

bool has_compilers_answers(Builder& builder, const Session& session, const std::string& name) {
  return record_of_answers(builder, session, name).has_value();
}

std::optional<client::CompileReply> stored_answer(Builder& builder, const Session& session,
                                                  const Words& command) {
  const auto record =
      command.size() == 2 ? record_of_answers(builder, session, command[0]) : std::nullopt;
  const auto answers = record ? unpack<CompilersAnswers>(record->details) : CompilersAnswers{};
  const auto answer = answers.find(command.back());
  if (answer == answers.end()) {
    return std::nullopt;
  }
  session.note_jit_record(*record);
  return client::CompileReply{.printed = answer->second.printed,
                              .messages = answer->second.messages};
}

}  // namespace opkiln::daemon

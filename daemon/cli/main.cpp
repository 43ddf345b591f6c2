#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "base/text.hpp"
#include "daemon/cli/commands.hpp"
#include "daemon/cli/lazy_steps.hpp"
#include "daemon/executors/executors.hpp"

namespace opkiln::daemon {
namespace {

constexpr int k_usage_status = 2;

std::vector<Subcommand> all_commands() {
  std::vector<Subcommand> commands;
  for (const auto group :
       {package_commands, prewarm_commands, framework_commands, toolkit_commands, doctor_commands,
        record_commands, store_commands, team_commands, daemon_commands}) {
    append(commands, group());
  }
  return commands;
}

void add_option(CLI::App& parser, const Option& option) {
  if (option.kind == Option::flag) {
    parser.add_flag(option.name)->description(option.help);
    return;
  }
  CLI::Option* added = parser.add_option(option.name)->description(option.help);
  added->type_name(added->get_positional() ? "" : "VALUE");
  added->required(option.kind == Option::required_value);
  if (option.kind == Option::values) {
    added->take_all();
    if (added->get_positional()) {
      added->expected(-1)->allow_extra_args();
    }
  }
}

CLI::App& add_command(CLI::App& root, const Subcommand& command) {
  CLI::App* parser = &root;
  for (const std::string& word : split(command.name, " ")) {
    const auto known =
        parser->get_subcommands([&](CLI::App* sub) { return sub->get_name() == word; });
    parser->require_subcommand(1);
    const char* group_summary =
        word == "toolkit" ? "Install or find a CUDA toolkit" : "Run, find or stop the daemon";
    parser = known.empty() ? parser->add_subcommand(word, group_summary) : known[0];
  }
  parser->description(command.summary);
  for (const Option& option : command.options) {
    add_option(*parser, option);
  }
  return *parser;
}

// The parser of the last word of the command that was typed.
CLI::App& innermost(CLI::App& parser) {
  return parser.get_subcommands().empty() ? parser : innermost(*parser.get_subcommands().front());
}

// A command's own, or the first of each in a group. Newer CLI11s would reflow them in a footer.
void print_examples(const CLI::App& asked, const std::vector<Subcommand>& commands,
                    const std::vector<CLI::App*>& parsers) {
  Words lines;
  for (size_t index = 0; index < commands.size(); ++index) {
    const Words examples = split(commands[index].examples, "\n");
    if (parsers[index] == &asked) {
      lines = examples;
    } else if (parsers[index]->get_parent() == &asked) {
      lines.push_back(examples.front());
    }
  }
  fmt::print("Examples:\n  {}\n", join(lines, "\n  "));
}

// The nearest command or option to the first word that was not understood.
std::string suggestion(CLI::App& parser) {
  const Words strays = parser.remaining();
  const bool is_option = !strays.empty() && strays[0].starts_with('-');
  Words names = transformed(parser.get_subcommands([&](CLI::App*) { return !is_option; }),
                            &CLI::App::get_name);
  if (is_option || !names.empty()) {  // `help` and `version` are often typed as commands.
    for (const CLI::Option* option :
         parser.get_options([](CLI::Option* it) { return it->nonpositional(); })) {
      names.push_back(option->get_name());
    }
  }
  return strays.empty() || names.empty() ? ""
                                         : fmt::format("'{}' is not known. Did you mean '{}'?",
                                                       strays[0], nearest(strays[0], names));
}

// The Python package's launcher passes on what only Python knows.
client::Caller describe_launcher() {
  client::Caller caller = client::describe_caller();
  caller.package_dirs =
      split(variable(caller.environment, "_OPKILN_PACKAGE_DIRS").value_or(""), ":");
  caller.python_prefix = variable(caller.environment, "_OPKILN_PREFIX").value_or("");
  return caller;
}

// Takes a `rest` option's words off the end, since CLI11 would interpret some of them.
Invocation cut_rest(const std::vector<Subcommand>& commands, int& argc, char** argv) {
  const auto command = std::ranges::find(commands, argc > 1 ? argv[1] : "", &Subcommand::name);
  if (command == commands.end() || command->options.empty() ||
      command->options.back().kind != Option::rest) {
    return {};
  }
  char** const end = argv + argc;
  const bool has_flags = command->options.size() > 1;
  char** first = std::find_if(argv + 2, end, [&](std::string_view word) {
    return word == "--" || !word.starts_with('-') ||
           (!has_flags && word != "--help" && word != "-h");
  });
  argc = static_cast<int>(first - argv);
  first += first != end && *first == std::string_view("--") ? 1 : 0;
  return {.given = {{command->options.back().name, {first, end}}}};
}

int dispatch(int argc, char** argv) {
  if (argc > 2 && argv[1] == k_executor_command) {
    return run_executor_helper(argv[2], {argv + 3, argv + argc});
  }
  if (argc > 3 && argv[1] == std::string_view("replay-command")) {
    return replay_command({argv + 2, argv + argc});
  }
  if (argc > 3 && argv[1] == std::string_view("record-call")) {
    return record_call({argv + 2, argv + argc});
  }
  CLI::App root(
      "Builds CUDA packages, extensions and kernels for your torch and GPUs, once for a whole "
      "team.",
      "opkiln");
  root.set_version_flag("--version", "opkiln " OPKILN_VERSION);
  const std::vector<Subcommand> commands = all_commands();
  const auto parsers =
      transformed(commands, [&](auto& command) { return &add_command(root, command); });
  Invocation invocation = cut_rest(commands, argc, argv);
  try {
    root.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    const std::string help = root.help();
    fmt::print("{}\n\n", trimmed_end(help, "\n"));
    print_examples(innermost(root), commands, parsers);
    return 0;
  } catch (const CLI::Success& shown) {
    return root.exit(shown);
  } catch (const CLI::ParseError& error) {
    const std::string nearest = suggestion(innermost(root));
    throw UsageError(nearest.empty() ? error.what() : nearest);
  }
  const size_t chosen = std::ranges::find_if(parsers, &CLI::App::parsed) - parsers.begin();
  invocation.caller = describe_launcher();
  for (const Option& option : commands[chosen].options) {
    if (const CLI::Option* parsed = parsers[chosen]->get_option(option.name); parsed->count() > 0) {
      invocation.given[option.name] = parsed->results();
    }
  }
  return commands[chosen].run(invocation);
}

}  // namespace
}  // namespace opkiln::daemon

int main(int argc, char** argv) try {
  // A job may have left it ignored, and then there would be no compiler's status to wait for.
  std::signal(SIGCHLD, SIG_DFL);
  return opkiln::daemon::dispatch(argc, argv);
} catch (const opkiln::daemon::UsageError& error) {
  fmt::print(stderr, "opkiln: {}\nRun with --help for usage.\n", error.what());
  return opkiln::daemon::k_usage_status;
} catch (const std::exception& error) {
  fmt::print(stderr, "opkiln: {}\n", error.what());
  return 1;
}

#include "daemon/recipes/command/cacheable.hpp"

#include <cctype>
#include <set>

#include "base/file.hpp"

namespace opkiln::daemon {
namespace {

// A list of names. Each also stands for itself with "=VALUE", and one that ends in "*" for all that
// start so.
class NameList {
 public:
  explicit NameList(std::string_view names) {
    for (const std::string& name : split(names, " ")) {
      name.ends_with('*') ? m_starts.push_back(trimmed_end(name, "*")) : void(m_whole.insert(name));
    }
  }

  bool has(const std::string& word) const {
    return m_whole.contains(word.substr(0, word.find('='))) ||
           std::ranges::any_of(m_starts, [&](auto& start) { return word.starts_with(start); });
  }

 private:
  std::set<std::string> m_whole;
  Words m_starts;
};

// What may follow -f or -fno-.
constexpr std::string_view k_features =
    // Code generation.
    "PIC PIE pic pie plt common exceptions cxx-exceptions non-call-exceptions rtti unwind-tables "
    "asynchronous-unwind-tables omit-frame-pointer function-sections data-sections visibility* "
    "semantic-interposition direct-access-external-data tls-model emulated-tls gnu-unique weak "
    "ident "
    "addrsig use-cxa-atexit use-init-array threadsafe-statics zero-initialized-in-bss jump-tables "
    "merge-constants merge-all-constants keep-inline-functions keep-static-* pack-struct short-* "
    "leading-underscore patchable-function-entry instrument-functions split-stack random-seed "
    "integrated-as integrated-cc1 verbose-asm unique-section-names fixed-* trampolines blocks "
    // Hardening and checks.
    "stack-protector* stack-clash-protection stack-check stack-reuse cf-protection hardened trapv "
    "trivial-auto-var-init zero-call-used-regs sanitize sanitize-recover sanitize-trap "
    "sanitize-address-use-after-* sanitize-undefined-trap-on-error "
    // Optimisation.
    "lto lto-partition fat-lto-objects use-linker-plugin use-ld whole-program* inline* align-* "
    "early-inlining partial-inlining indirect-inlining unroll-* peel-loops unswitch-loops loop-* "
    "split-loops split-paths split-wide-types prefetch-loop-arrays predictive-commoning tree-* "
    "vectorize slp-vectorize vect-cost-model simd-cost-model ipa-* sched* gcse* graphite* "
    "reorder-* "
    "devirtualize* if-conversion* modulo-sched* rename-registers tracer web ivopts crossjumping "
    "optimize-* expensive-optimizations aggressive-loop-optimizations delete-* lifetime-dse "
    "toplevel-reorder thread-jumps guess-branch-probability caller-saves defer-pop peephole* dce "
    "dse "
    "finite-loops allow-store-data-races conserve-stack shrink-wrap store-merging strict-* wrapv* "
    "builtin builtin-* elide-constructors openmp openmp-simd openmp-version "
    // Floating point.
    "fast-math math-errno finite-math-only unsafe-math-optimizations associative-math "
    "reciprocal-math rounding-math trapping-math signaling-nans signed-zeros cx-* fp-contract "
    "fp-model fp-exception-behavior excess-precision float-store single-precision-constant "
    "denormal-fp-math honor-* approx-func veclib "
    // Language.
    "permissive signed-char unsigned-char signed-bitfields unsigned-bitfields char8_t concepts* "
    "coroutines* constexpr-* template-* bracket-depth abi-version abi-compat-version "
    "clang-abi-compat aligned-new aligned-allocation sized-deallocation check-new access-control "
    "operator-names implicit-templates implicit-inline-templates implicit-constexpr gnu-keywords "
    "gnu89-inline asm ms-extensions declspec dollars-in-identifiers ext-numeric-literals "
    "lax-vector-conversions freestanding hosted exec-charset enforce-eh-specs new-ttp-matching "
    "relaxed-template-template-args delayed-template-parsing pch-preprocess pch-timestamp "
    "pch-instantiate-templates canonical-system-headers "
    // Debug information and messages.
    "file-prefix-map debug-prefix-map macro-prefix-map debug-types-section debug-default-version "
    "standalone-debug limit-debug-info eliminate-unused-debug-* var-tracking* dwarf2-cfi-asm "
    "diagnostics-color diagnostics-urls diagnostics-plain-output diagnostics-show-* "
    "color-diagnostics ansi-escape-codes caret-diagnostics show-column message-length max-errors "
    "error-limit macro-backtrace-limit track-macro-expansion pretty-templates elide-type tabstop";

constexpr std::string_view k_other_gnu_options =
    "-c -x -w -std --std -ansi -pedantic -pedantic-errors --pedantic -pipe -pthread -undef --param "
    "-O -O0 -O1 -O2 -O3 -O4 -Os -Oz -Og -Ofast -pg -target --target -stdlib -Qunused-arguments "
    "-g -g0 -g1 -g2 -g3 -ggdb* -gdwarf* -gline-tables-only -gmlt -gz -gcolumn-info -gstrict-dwarf "
    "-grecord-gcc-switches -gpubnames -ggnu-pubnames -gno-* -nostdinc -nostdinc++ -nostdlib "
    "-nostdlib++ -nodefaultlibs "
    "-nostartfiles -pie -no-pie -rdynamic -s -shared -shared-libgcc -static -static-lib* -rtlib";

// The tools to which an option passes others on, and those others.
const NameList* options_of_tool(const std::string& flag) {
  static const NameList of_assembler(
      "--noexecstack --execstack --32 --64 -m* -O* -W --no-warn --fatal-warnings --defsym "
      "--compress-debug-sections --nocompress-debug-sections --generate-missing-build-notes");
  static const std::map<std::string, NameList> tools{
      {"-Wa,", of_assembler},
      {"-Xassembler", of_assembler},
      {"-Xclang", NameList("-fopenmp -fcolor-diagnostics -fno-pch-timestamp")},
      {"-Xcicc", NameList("-O*")},
      {"-Xfatbin", NameList("-compress* --compress*")},
      {"-Xcudafe", NameList("--diag_* --display_error_number --promote_warnings --error_limit -w "
                            "--pending_instantiations")},
      {"-Xptxas",
       NameList(
           "-v --verbose -O* --opt-level -w --disable-warnings -Werror --warning-as-error -g "
           "-warn-* --warn-* -suppress-* --suppress-* -regUsageLevel --register-usage-level "
           "-dlcm -dscm -flcm -fscm --def-load-cache --def-store-cache --force-load-cache "
           "--force-store-cache -maxrregcount --maxrregcount -fmad --fmad -lineinfo -abi "
           "--generate-line-info -allow-expensive-optimizations -split-compile --split-compile "
           "--allow-expensive-optimizations --disable-optimizer-constants --maxntid "
           "-disable-optimizer-consts --minnctapersm")}};
  const auto tool = tools.find(flag);
  return tool == tools.end() ? nullptr : &tool->second;
}

bool has_any_of(std::string_view text, std::string_view characters) {
  return text.find_first_of(characters) != text.npos;
}

bool are_known_to_tool(const Flag& flag, const NameList& known) {
  return std::ranges::all_of(passed_on_by(flag), [&](const std::string& word) {
    if (word.starts_with('-')) {
      return known.has(word);
    }
    // It is an option's value, but the assembler takes any other word for a file.
    const bool is_plain = !has_any_of(word, "@./");
    return is_plain && (!flag.is_gnu_only || contains(word, "="));
  });
}

// conda's Python has -B for a folder with only a linker.
bool holds_no_compiler_part(const std::string& prefix) {
  return std::ranges::none_of(Words{"as", "cc1", "cc1plus", "specs", "include"}, [&](auto& part) {
    return is_present(prefix + part) || is_present(prefix + "/" + part);
  });
}

bool is_known_gnu_option(const Flag& flag) {
  static const NameList features(k_features);
  static const NameList others(k_other_gnu_options);
  const std::string& word = flag.words[0];
  // The compiler's fingerprint covers what it finds there, wherever it is asked from.
  if (flag.name == "-B" || flag.name == "--sysroot" || flag.name == "-isysroot") {
    return flag.value->starts_with('/') &&
           (flag.name != "-B" || holds_no_compiler_part(*flag.value));
  }
  if (word.starts_with("-f")) {
    return features.has(word.substr(word.starts_with("-fno-") ? 5 : 2));
  }
  // A warning changes only messages, and a machine option only code.
  if (flag.name == "-W" || flag.name == "-m") {
    return !has_any_of(word, "/@") && !word.starts_with("-module") && !word.ends_with("=help");
  }
  return others.has(flag.name == "-x" ? flag.name : word) || word.starts_with("--gcc-toolchain=/");
}

// parse_flags takes either compiler's spellings, since ops do.
bool is_spelled_for_gnu(const Flag& flag) {
  const std::string& word = flag.words[0];
  const bool takes_equals = flag.effect == Effect::code || flag.effect == Effect::link;
  return (word.starts_with(flag.name) || word.starts_with("-" + flag.name)) &&
         (takes_equals || !word.starts_with(flag.name + "=")) &&
         (takes_equals || !word.starts_with("--"));
}

// nvcc joins a value only to some of its single letters. It hands all values to a shell, in double
// quotes or, if they are options for a tool, in none.
bool is_spelled_for_nvcc(const Flag& flag) {
  static const NameList not_its_own("-iquote* -idirafter* --include --include-directory -MQ*");
  const std::string& word = flag.words[0];
  const std::string value = flag.value.value_or(word);
  const bool is_joined = flag.value && flag.words.size() == 1 && word == flag.name + value;
  const bool is_number =
      std::ranges::all_of(value, [](unsigned char c) { return std::isdigit(c); });
  const bool may_be_joined = flag.name == "-O" || flag.name == "-t"
                                 ? is_number
                                 : flag.name.size() == 2 && has_any_of(flag.name, "IDULl");
  const char* special = flag.effect == Effect::macro || flag.effect == Effect::target ? "$`\n"
                        : flag.name.starts_with("-X") ? "$`\n\\;&|<>()[]{}*?~#"
                                                      : "$`\n\\\"'";
  return !not_its_own.has(word) && !has_any_of(value, special) &&
         (flag.is_gnu_only ? flag.words.size() == 1 : !is_joined || may_be_joined);
}

// Folders that gcc's driver passes on are searched in an order of its own.
bool passes_on_cacheable(const Flag& flag) {
  return std::ranges::all_of(parse_flags(passed_on_by(flag), Dialect::gnu), [&](const Flag& inner) {
    const bool is_for_host =
        (inner.effect == Effect::code && inner.name != "-c" && inner.name != "-x") ||
        inner.effect == Effect::link || inner.effect == Effect::include_dir ||
        inner.effect == Effect::for_linker || inner.effect == Effect::for_compiler;
    return (inner.effect == Effect::macro || (flag.name == "-Xcompiler" && is_for_host)) &&
           is_cacheable(inner, Dialect::gnu);
  });
}

}  // namespace

bool is_cacheable(const Flag& flag, Dialect dialect) {
  if (flag.value == "" || flag.words.back().starts_with('@') ||
      !(dialect == Dialect::gnu ? is_spelled_for_gnu(flag) : is_spelled_for_nvcc(flag))) {
    return false;
  }
  if (const NameList* known = options_of_tool(flag.name)) {
    return are_known_to_tool(flag, *known);
  }
  switch (flag.effect) {
    case Effect::code:
    case Effect::link:
      return dialect == Dialect::gnu || flag.is_gnu_only ? is_known_gnu_option(flag)
                                                         : flag.name != "-v";
    case Effect::macro:
      return !has_any_of(*flag.value, "\r\n");
    case Effect::include_dir:
      return flag.value != "-" && !has_any_of(flag.value->substr(0, 1), "=$");  // The sysroot.
    case Effect::for_compiler:
      return passes_on_cacheable(flag);
    case Effect::target:
      return flag.value != "native";
    case Effect::unaccounted:
      return flag.name == "-o";
    case Effect::side_output:
    case Effect::response_file:
      return false;
    default:
      return true;
  }
}

}  // namespace opkiln::daemon

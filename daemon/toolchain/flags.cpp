#include "daemon/toolchain/flags.hpp"

#include "base/error.hpp"

namespace opkiln::daemon {
namespace {

enum class Arity {
  none,
  family,    // Whatever starts so, as -O2 or -fPIC.
  value,     // The next word, or what follows an equals sign.
  attached,  // Likewise, or whatever follows the name, as in -Ifolder.
};

struct OptionRow {
  std::optional<Dialect> dialect;  // Of both, if there is none.
  Arity arity;
  Effect effect;
  const char* options;  // Those that "|" joins are one, and the first is its usual spelling.
};

using enum Arity;
using enum Effect;
constexpr Dialect k_gnu = Dialect::gnu;
constexpr Dialect k_nvcc = Dialect::nvcc;

// Each of nvcc's is also known with two dashes. It hands those of gcc on to its host compiler.
constexpr OptionRow k_options[] = {
    {{}, attached, macro, "-D|--define-macro -U|--undefine-macro"},
    {{},
     attached,
     include_dir,
     "-I|--include-path|--include-directory -isystem|--system-include -iquote -idirafter"},
    {{}, attached, forced_include, "-include|--pre-include|--include"},
    {{}, attached, library_dir, "-L|--library-path"},
    {{}, attached, library, "-l|--library"},
    {{}, attached, response_file, "@|-optf|--options-file"},
    {{}, value, for_linker, "-Xlinker|--linker-options"},
    {{},
     none,
     dependencies,
     "-M -MM -MD|--generate-dependencies-with-compile -MP|--generate-dependency-targets -MG "
     "-MMD|--generate-nonsystem-dependencies-with-compile"},
    {{}, attached, dependencies, "-MF|--dependency-output -MT|--dependency-target-name -MQ"},
    {{},
     none,
     code,
     "-c|--compile -w|--disable-warnings -v|--verbose -lineinfo|--generate-line-info"},
    {{}, value, code, "-std|--std -ccbin|--compiler-bindir"},
    {{}, attached, unaccounted, "-o|--output-file"},

    {k_gnu, attached, for_linker, "-Wl,"},
    {k_gnu, attached, for_compiler, "-Wp, -Xpreprocessor"},
    {k_gnu, family, link, "-fopenmp -fsanitize -pthread -static -flto -fuse-ld"},
    {k_gnu, family, code,
     "-f -m -W -O -g -Q -no -pedantic --pedantic -shared -stdlib -rtlib -unwindlib --no- --gcc- "
     "--ld-path --config -shared-lib --rtlib --stdlib"},
    {k_gnu, none, code, "-ansi -pie -pg -p -pipe -rdynamic -s -trigraphs -undef -H"},
    {k_gnu, value, code,
     "-Xassembler -Xclang -mllvm -target|--target --param -specs|--specs --sysroot"},
    {k_gnu, attached, code, "-Wa, -x -T -u -z -e -B -isysroot"},
    {k_gnu, family, side_output,
     "-fstack-usage -fcallgraph-info -ftime- -fsave-optimization-record -fopt-info "
     "-fprofile-generate -fdiagnostics-format -fdeps- -frecord- -grecord-command-line"},
    {k_gnu, family, unaccounted,
     "-fprofile-use -fauto-profile -fbranch-probabilities -fprofile-arcs -ftest-coverage -fmodule "
     "-fdump- -gsplit-dwarf -fsyntax-only"},
    {k_gnu, value, unaccounted,
     "-iprefix -iwithprefix -iwithprefixbefore -imacros -include-pch -wrapper"},
    {k_gnu, none, unaccounted, "-I-"},

    {k_nvcc, value, for_compiler, "-Xcompiler|--compiler-options"},
    {k_nvcc, value, target, "-arch|--gpu-architecture -code|--gpu-code -gencode|--generate-code"},
    {k_nvcc, attached, host_code, "-O|--optimize -t|--threads"},
    {k_nvcc, value, host_code,
     "-Xcudafe|--cudafe-options -Xfatbin|--fatbin-options -Xnvlink|--nvlink-options -Xcicc -cudart "
     "-cudadevrt -x -rdc|--relocatable-device-code -default-stream -compress-mode -keep-dir "
     "-Werror "
     "-static-global-template-stub -device-entity-has-hidden-visibility -ftemplate-depth "
     "-ftemplate-backtrace-limit -hls|--host-linker-script"},
    {k_nvcc, none, host_code,
     "-g|--debug -expt-relaxed-constexpr -expt-extended-lambda -extended-lambda "
     "-allow-unsupported-compiler -Wno-deprecated-gpu-targets -forward-unknown-to-host-compiler "
     "-forward-unknown-to-host-linker -forward-unknown-opts -objtemp|--objdir-as-tempdir -shared "
     "-use-local-env -dc|--device-c -dw|--device-w -no-compress -noeh|--no-exceptions -jobserver "
     "-res-usage|--resource-usage -Wreorder -Wdefault-stream-launch -Wmissing-launch-bounds "
     "-Wext-lambda-captures-this -nohdinitlist|--no-host-device-initializer-list "
     "-nohdmoveforward|--no-host-device-move-forward -cubin -ptx -fatbin"},
    {k_nvcc, none, side_output, "-keep -save-temps"},
    {k_nvcc, value, side_output, "-time -fdevice-time-trace"},
    {k_nvcc, value, unaccounted, "-odir|--output-directory -ldir|--libdevice-directory"},
    {k_nvcc, none, unaccounted, "-lib -link -ltoir"},
    {k_nvcc, value, code,
     "-Xptxas|--ptxas-options -maxrregcount -ftz -fmad -prec-div -prec-sqrt -dopt -diag-suppress "
     "-diag-error -diag-warn -split-compile -split-compile-extended -Ofc|--Ofast-compile "
     "-opt-info|--optimization-info -brief-diag|--brief-diagnostics -jtd|--jump-table-density "
     "-device-stack-protector -frandom-seed -sanitize -e|--entries"},
    {k_nvcc, none, code,
     "-G|--device-debug -use_fast_math -extra-device-vectorization -restrict -m64 -lto "
     "-gen-opt-lto "
     "-dlto|--dlink-time-opt -ewp|--extensible-whole-program -src-in-ptx|--source-in-ptx -minimal "
     "-keep-device-functions -Wno-deprecated-declarations -err-no|--display-error-number "
     "-no-err-no|--no-display-error-number -device-int128 -device-float128 -no-align-double "
     "-default-device|--device-as-default-execution-space"},
};

struct KnownOption {
  std::string name;
  Arity arity;
  Effect effect;
  bool is_gnu_only;
};

using Spellings = std::map<std::string, KnownOption, std::less<>>;

Spellings spellings_in(Dialect dialect) {
  Spellings known;
  for (const OptionRow& row : k_options) {
    for (const std::string& option :
         split(row.dialect == k_nvcc && dialect == k_gnu ? "" : row.options, " ")) {
      const Words names = split(option, "|");
      for (const std::string& name :
           row.dialect == k_nvcc ? names + Words{"-" + names[0]} : names) {
        known.insert_or_assign(name,
                               KnownOption{names[0], row.arity, row.effect, row.dialect == k_gnu});
      }
    }
  }
  return known;
}

// The longest spelling that fits wins. Sets `takes_next` if the value is the next word.
Flag match_option(const std::string& word, const Spellings& known, bool& takes_next) {
  for (size_t size = word.size(); size > 0; --size) {
    const auto found = known.find(std::string_view(word).substr(0, size));
    if (found == known.end()) {
      continue;
    }
    const auto& [name, arity, effect, is_gnu_only] = found->second;
    const bool has_equals = word[size] == '=';
    if (arity == family || size == word.size()) {
      takes_next = arity == value || arity == attached;
      return {name, effect, {}, {word}, is_gnu_only};
    }
    if (arity != none && (has_equals || (arity == attached && !word.starts_with("--")))) {
      return {name, effect, word.substr(size + (has_equals ? 1 : 0)), {word}, is_gnu_only};
    }
  }
  return {word, word.starts_with('-') ? unaccounted : operand, {}, {word}};
}

}  // namespace

std::vector<Flag> parse_flags(const Words& words, Dialect dialect) {
  static const Spellings of_gnu = spellings_in(k_gnu);
  static const Spellings of_nvcc = spellings_in(k_nvcc);
  std::vector<Flag> flags;
  for (auto word = words.begin(); word != words.end(); ++word) {
    bool takes_next = false;
    flags.push_back(match_option(*word, dialect == k_gnu ? of_gnu : of_nvcc, takes_next));
    if (takes_next && word + 1 == words.end()) {
      fail("the flag {} needs a value after it.", *word);
    }
    if (takes_next) {
      flags.back().value = flags.back().words.emplace_back(*++word);
    }
  }
  return flags;
}

Words words_of(const std::vector<Flag>& flags) {
  Words words;
  std::ranges::for_each(flags, [&](const Flag& flag) { append(words, flag.words); });
  return words;
}

Words split_outside_quotes(std::string_view text, std::string_view separators) {
  Words pieces{""};
  bool is_quoted = false;
  for (const char c : text) {
    is_quoted ^= c == '"';
    if (!is_quoted && separators.find(c) != separators.npos) {
      pieces.emplace_back();
    } else {
      pieces.back() += c;
    }
  }
  std::erase(pieces, "");
  return pieces;
}

Words passed_on_by(const Flag& flag) {
  const std::string& options = flag.value.value();
  if (flag.is_gnu_only) {
    return flag.name.ends_with(',') ? split(options, ",") : Words{options};
  }
  return flag.name == "-Xlinker"
             ? Words{options}
             : split_words(join(split_outside_quotes(options, ","), " "));  // As a shell does.
}

std::string value_of(const std::vector<Flag>& flags, std::string_view name) {
  const auto last =
      std::find_if(flags.rbegin(), flags.rend(), [&](auto& flag) { return flag.name == name; });
  return last == flags.rend() ? "" : last->value.value_or("");
}

}  // namespace opkiln::daemon

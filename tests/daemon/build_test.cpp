#include <algorithm>
#include <array>
#include <atomic>
#include <set>
#include <thread>

#include "base/process_facts.hpp"
#include "base/text.hpp"
#include "daemon/build/admission.hpp"
#include "daemon/build/key.hpp"
#include "daemon/build/session.hpp"
#include "daemon/inputs/directives.hpp"
#include "daemon/inputs/tracker.hpp"
#include "daemon/recipes/op/variants.hpp"
#include "daemon/toolchain/cpu_target.hpp"
#include "daemon/toolchain/libraries.hpp"
#include "tests/support/catch.hpp"

namespace opkiln::daemon {
namespace {

std::string included_by(std::string_view text) {
  Words names;
  for (const Directive& directive : scan_directives(text).includes) {
    names.push_back(directive.name);
  }
  return join(names, " ");
}

TEST_CASE("includes are found however they are written") {
  CHECK(included_by("#include <a//b.h>\n  #  include\"c.h\"\n%:include <d.h>") == "a//b.h c.h d.h");
  CHECK(included_by("#inc\\\r\nlude /* x */ <a.h>\n#if A /* \n */\n#include \"b.h\"") == "a.h b.h");
  CHECK(included_by("int n = 1'000; char c = '\"';\n#include <a.h>") == "a.h");
  CHECK(included_by("#if 0\nit's\n#endif\nauto s = \"/*\";\n#include <a.h>") == "a.h");
  CHECK(included_by("auto s = R\"x(\n/* )\" )x\";\n#include <a.h>") == "a.h");
  CHECK(included_by("// #include <a.h>\n/*\n#include <b.h>\n*/").empty());
  CHECK(scan_directives("#include NAME").has_computed_include);
}

TEST_CASE("what no key can cover is named") {
  CHECK(scan_directives("puts(__TIMESTAMP__);").untrackable == "__TIMESTAMP__");
  CHECK(scan_directives("asm(\".incbin \\\"blob\\\"\");").assembler_input == ".incbin");
  for (const char* text :
       {R"(asm(".INCBIN \"a\"");)", R"(asm(".inc" "bin \"a\"");)", R"(asm(".inc\x62in\t\"a\"");)",
        R"(asm(".\151ncbin \"a\"");)", "#define A(n) asm(\".\" #n)\nA(incbin \"a\");"}) {
    CHECK(scan_directives(text).assembler_input == ".incbin");
  }
  CHECK(scan_directives(R"(f("", "\\", "a.included");)").assembler_input.empty());
  CHECK(scan_directives("#embed \"blob\"").untrackable == "#embed");
  CHECK(scan_directives("// __TIME__\nputs(\"__DATE__\"); int MY__TIME__;").untrackable.empty());
}

TEST_CASE("a test for a header is named, passed on or opaque") {
  const auto kinds = [](std::string_view text) {
    std::string found;
    for (const MacroLine& line : scan_directives(text).macro_lines) {
      for (const HeaderTest& test : header_tests_in(line, "HAS")) {
        found += test.kind == HeaderTest::literal     ? test.header.name
                 : test.kind == HeaderTest::forwarded ? "passed on"
                                                      : "opaque";
      }
    }
    return found;
  };
  CHECK(kinds("#if defined(HAS) && HAS ( <a/b.h> ) // HAS(x)\n#elif HAS(\"c.h\")") == "a/b.hc.h");
  CHECK(kinds("#define MY_HAS(x) HAS(x)") == "passed on");
  CHECK(kinds("#define MY_HAS HAS\n") == "passed on");
  CHECK(kinds("#define MY_HAS(x) HAS(<x>)") == "opaque");
  CHECK(kinds("#define MY_HAS(x) HAS(#x)") == "opaque");
  CHECK(kinds("#if HAS(NAME)") == "opaque");
  CHECK(kinds("#ifndef HAS\n#define HAS(x) 0\nint HAS(int);").empty());
}

TEST_CASE("an option keeps its value, whatever that looks like") {
  CompileOptions nvcc(Dialect::nvcc);
  nvcc.add({"-Xcompiler", "-DA", "--use_fast_math", "-Xptxas", "-O3", "-lto", "-t4",
            "-Xcompiler=-Iinc,-MMD,-Wall"},
           "/op");
  CHECK(nvcc.flags == Words{"-Xcompiler", "-DA", "--use_fast_math", "-Xptxas", "-O3", "-lto", "-t4",
                            "-Xcompiler=-Wall"});
  CHECK(nvcc.include_roots.at(0).path == "/op/inc");
  CHECK((nvcc.defines.empty() && nvcc.libraries.empty() && nvcc.unaccounted.empty()));

  CompileOptions gnu;
  gnu.add({"-Xlinker", "-L", "-Xlinker", "lib", "-Wl,--library=z", "-MT", "-lx", "-Wp,-MD,out.d",
           "-Xlinker", "--whole-archive"},
          "/op");
  CHECK(gnu.linker_dirs == Words{"/op/lib"});
  CHECK(gnu.linker_libraries == Words{"z"});
  CHECK(gnu.libraries == Words{"-Wl,--whole-archive"});
  CHECK(gnu.depfile == "/op/out.d");
  for (const char* option : {"--coverage", "-fprofile-use", "-Xpreprocessor=-include", "--novel"}) {
    gnu.add({option}, "/op");
    CHECK(gnu.unaccounted == option);
  }
}

TEST_CASE("a library is shared by the end of its name") {
  CHECK((is_shared("/a/libm.so") && is_shared("libm.so.6.1")));
  CHECK_FALSE((is_shared("libmy.solver.a") || is_shared("/a.so/libm.a") || is_shared("lib.so.a")));
}

TEST_CASE("a depfile's escapes are undone") {
  CHECK(parse_depfile("op: a\\ b.h \\\n /c\\#$$.h ./d.h\n", "/at") ==
        Words{"/at/a b.h", "/c#$.h", "/at/d.h"});
}

TEST_CASE("different words never make one key") {
  std::set<cache::Digest> digests;
  const std::vector<Words> lists{{}, {""}, {"", ""}, {"a b"}, {"a", "b"}, {"ab"}, {"{3:a b}"}};
  for (const Words& words : lists) {
    RequestKey key("test");
    key.add("flags", words);
    digests.insert(key.digest());
  }
  CHECK(digests.size() == lists.size());
}

TEST_CASE("flags are sorted by what they name") {
  CompileOptions options;
  options.add(
      {"-O3", "-I", "inc", "-isystem/usr/x", "-DN=a b", "-U", "M", "-Llib", "-lm", "-lineinfo"},
      "/op");
  CHECK(options.flags == Words{"-O3", "-lineinfo"});
  CHECK(options.defines == Words{"-DN=a b", "-UM"});
  CHECK(options.include_roots.at(0).path == "/op/inc");
  CHECK(options.include_roots.at(1).role == Root::system);
  CHECK(options.library_dirs == Words{"/op/lib"});
  CHECK(options.libraries == Words{"m"});
  CHECK_THROWS_WITH(options.add({"-I"}, "/op"), mentions("-I needs a value"));
}

TEST_CASE("variants expand as in a shell, in one spelling") {
  CHECK(expand_variants({"f< {unsigned  int, {a,b}c}, 1 >", "f<ac,1>"}) ==
        Words{"f<ac,1>", "f<bc,1>", "f<unsigned int,1>"});
  CHECK_THROWS_WITH(expand_variants({"f<{a,b>"}), mentions("never closed"));
}

TEST_CASE("code is served only where its requirements hold") {
  const client::Cpu avx2 = named_cpu_target("x86-64-v3").cpu;
  const client::Cpu avx512 = named_cpu_target("x86-64-v4").cpu;
  CHECK(cpu_target(avx2, "").name == "x86-64-v3");
  CHECK(cpu_target(avx512, "").name == "x86-64-v4");
  CHECK(unmet_requirement({"x86_64", avx2.features}, avx512, 2028).empty());
  CHECK_THAT(unmet_requirement({"x86_64", avx512.features}, avx2, 2028), mentions("avx512f"));
  CHECK(unmet_requirement({"aarch64"}, avx2, 2028) == "needs aarch64");
  CHECK(unmet_requirement({.cpu_architecture = "x86_64", .glibc = 2036}, avx2, 2028) ==
        "needs glibc 2.36");
}

TEST_CASE("compiles are bounded by memory as well as by cores") {
  const auto most_at_once = [](int jobs, std::uint64_t bytes) {
    Admission admission;
    std::atomic<int> running = 0;
    std::array<int, 32> seen{};
    std::vector<std::jthread> threads;
    for (int& count : seen) {
      threads.emplace_back([&] {
        admission.run(
            {jobs, bytes}, [] {},
            [&](const Admission::MustYield&) {
              count = ++running;
              std::this_thread::sleep_for(std::chrono::milliseconds(1));
              --running;
            });
      });
    }
    threads.clear();
    return std::ranges::max(seen);
  };
  CHECK(most_at_once(3, 1) <= 3);
  CHECK(most_at_once(32, 2 * available_memory()) == 1);
}

// Holds that many megabytes for a second, in a process of its own.
void hold_memory(int megabytes, const Admission::MustYield& must_yield) {
  const std::string code =
      fmt::format("import time; held = b'x' * ({} << 20); time.sleep(1)", megabytes);
  run({.arguments = {"python3", "-c", code},
       .environment = client::current_environment(),
       .checkpoint = [&] { must_yield() ? throw Abandoned() : void(); }});
}

TEST_CASE("jobs that outgrow the memory yield, and later ones of their family are known better") {
  Admission admission([] { return std::uint64_t{300} << 20; });
  std::atomic<int> starts = 0;
  std::atomic<int> ends = 0;
  const auto run_two = [&] {
    const auto job = [&] {
      admission.run(
          {8, 1, "large"}, [] {},
          [&](const Admission::MustYield& must_yield) {
            ++starts;
            hold_memory(200, must_yield);
            ++ends;
          });
    };
    const std::jthread first(job);
    const std::jthread second(job);
  };
  run_two();
  CHECK(starts == 3);
  CHECK(ends == 2);
  run_two();
  CHECK(starts == 5);
  CHECK(ends == 4);
}

}  // namespace
}  // namespace opkiln::daemon

// Which files may be compiled as one, and under what names. tests/launcher/test_merging.py has nvcc
// confirm it.
#include "daemon/recipes/merge/merged_source.hpp"
#include "tests/support/catch.hpp"

namespace opkiln::daemon {
namespace {

constexpr const char* k_library = R"(
  struct float2 { float x, y; };
  int abs(int);
  float shuffle(float);
  namespace at { class Tensor {}; struct Half {}; Tensor cross(Tensor); void swap(Tensor&); }
  namespace std { template <class T> struct hash; }
)";

// `more` is a further header, which comes before the code, or at its "@".
std::unique_ptr<SourceFile> file_of(const std::string& name, const std::string& code,
                                    const std::string& more = "") {
  static HeaderTexts known;
  const size_t at = contains(code, "@") ? code.find('@') : 0;
  const std::string place = "# 1 \"" + name + "\"\n";
  Pass pass{.parts = {{place, "#include <library>", known.read(k_library, 0)},
                      {place + code.substr(0, at), "#include <more>", known.read(more, 0)},
                      {place + code.substr(at == 0 ? 0 : at + 1)}}};
  return std::make_unique<SourceFile>(name, std::vector{pass});
}

std::string conflict(const std::string& first, const std::string& second,
                     const std::string& header_of_first = "") {
  return conflict_between(*file_of("a.cu", first, header_of_first), *file_of("b.cu", second));
}

// Their own text, without blanks.
std::string merged(const std::string& first, const std::string& second) {
  const auto a = file_of("a.cu", first);
  const auto b = file_of("b.cu", second);
  REQUIRE(conflict_between(*a, *b).empty());
  std::string text;
  const MergedSource source({a.get(), b.get()}, [](const std::string& file) { return file; });
  for (const std::string& line : split(source.text, "\n")) {
    text += line.starts_with('#') || line.starts_with("//") ? "" : join(split(line, " "), "");
  }
  return text;
}

}  // namespace

TEST_CASE("what two files declare alike is written once") {
  const std::string shared = "namespace n { template <class T> struct Box { T value; }; }";
  CHECK(merged(shared + "void a(n::Box<int>) {}", shared + "void b(n::Box<int>) {}") ==
        "namespacen{template<classT>structBox{Tvalue;};}voida(n::Box<int>){}voidb(n::Box<int>){}");
  CHECK(merged("int f(int x, float y = 1); int g() { return f(1); }", "int f(int, float z) {}") ==
        "intf(intx,floaty=1);intg(){returnf(1);}intf(int,floatz){}");
  const std::string counter = "inline int next() { static int n; return ++n; }";
  CHECK(merged(counter, counter) == "inlineintnext(){staticintn;return++n;}");
}

TEST_CASE("a name with two meanings gets a suffix, and so does what depends on it") {
  const std::string user = "inline int twice() { return 2 * size; }";
  CHECK(merged("const int size = 1;" + user, "const int size = 2;" + user) ==
        "constintsize=1;inlineinttwice(){return2*size;}"
        "constintsize_opkiln1=2;inlineinttwice_opkiln1(){return2*size_opkiln1;}");
  CHECK(merged("enum { one, two };", "enum { two };") == "enum{one,two};enum{two_opkiln1};");
  CHECK(merged("static int f(int) {}", "static int f(long) {}") ==
        "staticintf(int){}staticintf_opkiln1(long){}");
  CHECK(merged("static void g() {}", "void h() { int g; }") ==
        "staticvoidg_opkiln1(){}voidh(){intg;}");
}

TEST_CASE("each file keeps its own state") {
  const std::string state = GENERATE(
      "static int n;", "namespace { int n; }", "__attribute__((device)) int n;",
      "static int n() { static int calls; return ++calls; }", "static const char* n;",
      "namespace { struct n {}; }", "static __attribute__((global)) void n() {}",
      "struct n { __attribute__((device)) int next() { static int calls; return ++calls; } };",
      "inline __attribute__((host)) __attribute__((device)) void n() { static int calls; }");
  CAPTURE(state);
  CHECK(contains(merged(state, state), "n_opkiln1"));
}

TEST_CASE("files stay apart where one would see what it must not") {
  const auto [first, second] = GENERATE(table<std::string, std::string>({
      {"inline at::Half shuffle(at::Half) {}", "void b() { shuffle(at::Half()); }"},
      {"using namespace at;", "void b() {}"},
      {"using at::cross;", "void b() { cross(1); }"},
      {"inline float2 operator+(float2, float2) {}", "void b() {}"},
      {"namespace std { template <> struct hash<float2> {}; }", "void b() {}"},
      {"template <> struct std::hash<float2> {};", "void b() {}"},
      {"void f(int) {}", "void f(double); void b() { f(1); }"},
      {"struct P { int x; }; void a(P) {}", "struct P { long x; }; void b(P) {}"},
      {"extern \"C\" { inline int f() { return 1; } }", "extern \"C\" inline int f() {}"},
      {"extern \"C\" int f(int);", "int f(int); int b() { return f(1); }"},
      {"static int f(); int f() { static int n; }", "static int f(); int f() { static int n; }"},
      {"template <class T> T f(); template <class T> T f() { return 1; }",
       "template <class T> T f(); template <class T> T f() { return 2; }"},
      {"inline int n = 1;", "inline int n = 2;"},
      {"static void f() { g(__func__); }", "static void f() { h(__func__); }"},
      {"static void swap(int&) {}", "static void swap(long&) {}"},
      {"template <class T> void f(T); template <> void f(int) {}", "template <class T> void f(T);"},
      {"void a() { extern float shared[]; }", "void b() { extern int shared[]; }"},
      {"inline void f(long) {} inline void f(int) {}",
       "inline void f(long) {} void b() { f(1); } inline void f(int) {}"},
      {"using namespace at;", "void b() {} using namespace at;"},
  }));
  CAPTURE(first, second);
  CHECK(!conflict(first, second).empty());
}

TEST_CASE("another file's outside headers count only where they could change a call") {
  CHECK(!conflict("", "float b() { return abs(.5f); }", "float abs(float);").empty());
  CHECK(!conflict("", "void b(at::Half h) { f(h); }", "namespace at { void f(Half); }").empty());
  CHECK(!conflict("", "void b() {}", "float2 operator*(float2, int);").empty());
  CHECK(!conflict("", "void b() {}", "using namespace at;").empty());
  CHECK(conflict("", "float b() { return at::abs(.5f); }", "float abs(float);").empty());
  CHECK(conflict("", "float b() { return abs(.5f); }", "int abs(int value) {}").empty());
  CHECK(conflict("", "float b() { return abs(.5f); }", "struct N {}; N abs(N);").empty());
  CHECK(conflict("", "float b() { return abs(.5f); }", "namespace n { int abs(float); }").empty());
}

TEST_CASE("some files are never merged") {
  const std::string code = GENERATE(
      "static const Init init(Library::DEF, &define, \"ops\", 12);", "Registrar registrar;",
      "int first = next();", "extern int other; const int copy = other;", "Timer timer(start);",
      "__attribute__((constructor)) void start() {}", "[[gnu::weak]] void f() {}",
      "\n#pragma pack(1)\n", "asm(\".globl x\");", "namespace n { @ }",
      "float a() { return abs(.5f); } @", "static float abs(double) {} @");
  CAPTURE(code);
  CHECK_THROWS_AS(file_of("a.cu", code, "float abs(float);"), Unmergeable);
}

TEST_CASE("declarations are told apart and named") {
  const std::vector<Token> tokens = tokenize(R"x(
    template <int N, bool B = N < 3> requires (N > 0) && C<N> static auto a(T) -> X<N> { s = "}"; }
    struct __attribute__((aligned(8))) b final : Base<decltype(f(1))> { b() : x{1} {} };
    typedef void (*c)(int);
    constexpr int d[2] = {1'000, 2}, e = X<1, 2>::value;
    Owner<int>::f::f(int x) try : y{x}, z(R"(")") {} catch (...) {}
    typedef enum { g, h = 1 << 2 } i;
    template <class T> using j = T;
  )x");
  std::set<std::string> inline_namespaces;
  std::string names;
  for (const Declaration& each : split_declarations(tokens, inline_namespaces)) {
    CHECK(each.kind != Declaration::unknown);
    names += join(Words(each.names.begin(), each.names.end()), "") + " ";
  }
  CHECK(names == "a b c de f ghi j ");
}

}  // namespace opkiln::daemon

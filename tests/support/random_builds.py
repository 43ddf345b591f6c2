"""Random projects, commands and edits, to be compiled with and without the launcher."""

import os
import re
import shutil
import subprocess
from pathlib import Path

CHECKOUTS = ["plain", "other", "with blank", "é#1", "a,b", "o'b$x(y)&z"]
FOLDERS = ["one", "two", "in c", "one/sub", "src"]
HEADERS = ["a.h", "b.h", "sub/c.h", "forced.h", "optional.h"]

GNU_FLAGS = [
    *["-O2", "-g", "-g", "-Wall", "-fPIC", "-DN=1", "-DN=2", "-UN", '-DN="a, b"', "-D N=3"],
    *["-Wp,-DN=4", "-Werror", "-Wa,--noexecstack", "-lm", "-pipe", "-include forced.h"],
]
NVCC_FLAGS = [
    *["-O2", "-g", "-DN=1", "-DN=2,M=1", "-DN='7'", "-Xcompiler -fPIC,-Wall", "--threads 2"],
    *["-Xcompiler -Itwo", "-Xcompiler=-isystem,one", "-Ione,two", "-isystem=two,one"],
    "-include forced.h",
]
# Those that no record can replay, or that the compiler refuses.
ODD_GNU_FLAGS = [
    *["-Wp,-DN=__DATE__", "-DN=__DATE__", "-fstack-usage", "-Wp,-Itwo", "-I=one", "-Wa,-Ione"],
    *["-Xpreprocessor -Ione", "-imacros forced.h", "-fno-such-thing", "--sysroot=root"],
]
ODD_FLAGS = {
    "gcc": [*ODD_GNU_FLAGS, "-Wa,@assembler", "-specs=specs", "-Wa,--64,-al=x.lst"],
    "clang-19": [*ODD_GNU_FLAGS, "-Xclang -Itwo", "-foptimization-record-file=x.yaml"],
    "nvcc": ["-DN=$NUMBER", "-odir=out", "-time=x.csv", "-isystemone"],
}
VARIABLES = {
    "CPATH": ["one", "two", "{root}/one"],
    "C_INCLUDE_PATH": ["one", "{root}/two"],
    "NVCC_APPEND_FLAGS": ["-DM=2", "-DM='8'", '-DM="a b"', "-Itwo"],
    "SOURCE_DATE_EPOCH": ["0", "100000"],
    "NUMBER": ["5", "6"],
}
DEPFILES = ["", "-MD", "-MD -MF x.dep", "-MMD", "-MD -MP -MT target", "-MMD -MF x.dep"]


def header_text(random, name):
    word = Path(name).stem
    inner = random.choice(["", "", "", '#include "b.h"', "#include <b.h>", '#include "sub/c.h"'])
    inner = random.choice([inner] * 9 + [f"#include_next <{name}>"] * (word != "optional"))
    return f"""#ifndef HAS_{word}
        #define HAS_{word}
        {inner}
        const char* {word}[] = {{"<{word} {random.randrange(2)}>", __FILE__}};
        #endif
        """


def source_text(random):
    lines = ['#include "a.h"', "#include <b.h>", "#include <sub/c.h>", "static int unused;"]
    lines += ["#if __has_include(<optional.h>)\n#include <optional.h>\n#endif"]
    lines = random.sample(lines, random.randrange(1, len(lines) + 1))
    rare = ['#define NAME "a.h"\n#include NAME', '__asm__(".incbin \\"data\\"");', "#error no"]
    rare += ['__asm__(".long K");', "#ifdef __CUDA_ARCH__\n#include <b.h>\n#endif"]
    if random.random() < 0.25:
        lines.insert(random.randrange(len(lines)), random.choice(rare))
    lines += ["#define Q(...) #__VA_ARGS__", "#define S(...) Q(__VA_ARGS__)"]
    return "\n".join([*lines, 'const char* own[] = {"<" S(N) S(M) ">", __FILE__};\n'])


class Project:
    """Two checkouts and a command, of which each step changes one thing."""

    def __init__(self, random, folder, compiler, ending):
        self.random, self.compiler, self.source = random, compiler, f"src/main.{ending}"
        self.checkouts = [folder / name for name in random.sample(CHECKOUTS, 2)]
        self.root = self.checkouts[0]
        for name in [*FOLDERS, "build/out", "out", "root/usr/include"]:
            (self.root / name).mkdir(parents=True, exist_ok=True)
        for name in HEADERS[:-1]:
            self.write(f"base/{name}", header_text(random, name).replace("_next", ""))
        for _ in range(5):
            self.edit_header()
        self.edit_source()
        self.edit_other_inputs()
        self.copy_checkout()
        self.search, self.flags = [], []
        self.variables = {"SOURCE_DATE_EPOCH": "0"}
        for _ in range(3):
            self.change_search()
        self.change_flags()
        self.change_outputs()
        self.change_spelling()

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def edit_header(self):
        name = self.random.choice(HEADERS)
        self.write(f"{self.random.choice([*FOLDERS, '.'])}/{name}", header_text(self.random, name))

    def remove_header(self):
        files = sorted(path for path in self.root.rglob("*.h*") if "base" not in path.parts)
        if files:
            self.random.choice(files).unlink()

    def precompile_header(self):
        header = self.root / self.random.choice(["base/a.h", "base/b.h", "base/forced.h"])
        output = self.root / self.random.choice([*FOLDERS, "."]) / f"{header.name}.gch"
        if self.compiler == "gcc" and self.random.random() < 0.3:
            command = ["gcc", "-Ione", "-Ibase", header, "-o", output]
            subprocess.run(command, cwd=self.root, capture_output=True, check=False)

    def edit_source(self):
        self.write(self.source, source_text(self.random))

    def edit_other_inputs(self):
        for folder in (".", "build", "one"):
            number = self.random.randrange(2)
            self.write(f"{folder}/data", f"<data {number}>")
            self.write(f"{folder}/assembler", f"--defsym K={number}")
            self.write(f"{folder}/specs", f"*cpp:\n+ -DM={number}\n\n")

    def switch_checkout(self):
        self.checkouts.reverse()
        self.root = self.checkouts[0]

    def copy_checkout(self):
        shutil.rmtree(self.checkouts[1], ignore_errors=True)
        shutil.copytree(self.root, self.checkouts[1])
        self.switch_checkout()

    def change_search(self):
        kinds = ["-I", "-I", "-isystem"] + ["-iquote", "-idirafter"] * (self.compiler != "nvcc")
        self.search.append((self.random.choice(kinds), self.random.choice(FOLDERS)))
        self.search = self.random.sample(self.search, min(len(self.search), 3))

    def swap_search(self):
        kinds, folders = zip(*self.search)
        self.search = list(zip(self.random.sample(kinds, len(kinds)), folders))

    def change_flags(self):
        usual = NVCC_FLAGS if self.compiler == "nvcc" else GNU_FLAGS
        self.flags = self.random.sample(usual, self.random.randrange(3))
        if self.random.random() < 0.2:
            self.flags.append(self.random.choice(ODD_FLAGS[self.compiler]))

    def change_variable(self):
        name = self.random.choice(sorted(VARIABLES))
        self.variables[name] = self.random.choice(VARIABLES[name])

    def change_outputs(self):
        outputs = ["", "-o x.o", "-o out/y.cu.o"]
        self.outputs = f"{self.random.choice(outputs)} {self.random.choice(DEPFILES)}".split()

    def change_spelling(self):
        self.start = self.random.choice(["", "", "./", "../", "{root}/", "{root}/"])
        self.is_linked = self.random.random() < 0.2
        quotings = [r'"\g<0>"', r"'\g<0>'", r"\\\g<0>"]
        self.quoting = self.random.choice(quotings) if self.random.random() < 0.3 else None

    def step(self):
        """Returns the name of the change."""
        steps = [
            self.edit_header,
            self.switch_checkout,
            self.copy_checkout,
            self.change_outputs,
        ] * 3
        steps += [self.remove_header, self.precompile_header, self.edit_other_inputs] * 2
        steps += [self.edit_source, self.change_search, self.swap_search, self.change_flags]
        steps += [self.change_variable, self.change_spelling]
        step = self.random.choice(steps)
        step()
        return step.__name__

    def command(self):
        """Its arguments, folder and variables."""
        start = self.start.format(root=self.root)
        folder = self.root / "build" if start == "../" else self.root
        words = []
        for flag in self.flags:
            words += [flag] if '"' in flag else flag.split()
        last = "-isystem" if self.compiler == "nvcc" else "-idirafter"
        for kind, name in [*self.search, (last, "base")]:
            words += [kind + start + name] if kind == "-I" else [kind, start + name]
        if self.quoting:
            quoted = [re.sub(r"[ (=]", self.quoting, word.replace("'", "\\'")) for word in words]
            (folder / "flags").write_text("\n".join(quoted))
            words = ["-optf", "flags"] if self.compiler == "nvcc" else ["@flags"]
        link = self.root.with_name("link")
        link.unlink(missing_ok=True)
        link.symlink_to(folder)
        variables = {name: text.format(root=self.root) for name, text in self.variables.items()}
        variables["PWD"] = str(link if self.is_linked else folder)
        return [*words, "-c", start + self.source, *self.outputs], folder, variables


def files_in(folder):
    return {Path(parent, name) for parent, _, names in os.walk(folder) for name in names}


def rules_in(depfile):
    """Compilers differ in where they break lines, and nvcc in its blanks and its order."""
    lines = depfile.read_text().replace("\\\n", " ").splitlines()
    rules = (re.split(r" ?:(?: |$)", line, maxsplit=1) for line in lines if line.strip())
    return {target: set(re.findall(r"(?:\\ |\S)+", names)) for target, names in rules}


def outcome(compiler, words, folder, environment):
    """All that a build can see of a compile. The files that it made are removed."""
    before = files_in(folder)
    done = subprocess.run([compiler, *words], cwd=folder, env=environment, capture_output=True)
    said = re.sub(rb"\S*/(cc\w{6}|tmpxft_\w+-\w+|main-\w{6})\.", b"", done.stdout + done.stderr)
    files = {}
    for path in files_in(folder) - before:
        name = str(path.relative_to(folder))
        if path.suffix in (".d", ".dep"):
            if done.returncode == 0:
                files[name] = rules_in(path)
        elif path.suffix != ".o":
            files[name] = None
        elif any(word.endswith(".cu") for word in words):  # Its objects are never the same twice.
            files[name] = set(re.findall(rb"<[\w ',\"]+>\0|[ -~]*\.(?:h|cu)\0", path.read_bytes()))
            files[name] = {text for text in files[name] if b"tmpxft" not in text}
        else:
            files[name] = path.read_bytes()
        path.unlink()
    return done.returncode, said, files

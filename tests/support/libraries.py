"""Static and shared libraries whose one function, `part`, returns a given number."""

import subprocess


def build_library(path, number, thin=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    code = f"int part(void) {{ return {number}; }}"
    is_shared = path.suffix == ".so"
    output = path if is_shared else path.with_name(f"{path.name}.o")
    command = ["gcc", "-fPIC", "-shared" if is_shared else "-c", "-xc", "-", "-o", output]
    subprocess.run(command, input=code, text=True, check=True)
    if not is_shared:
        path.unlink(missing_ok=True)
        mode = "rcsDT" if thin else "rcsD"
        subprocess.run(["ar", mode, path.name, output.name], cwd=path.parent, check=True)
    return path

"""Hands the native build to tools/native_build.py. The package's metadata is in pyproject.toml."""

import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))

from tools import native_build
from tools.toolchains import ToolMissingError


class Build(build_ext):
    def run(self) -> None:
        package = Path(self.get_ext_fullpath("flash_ext._C")).parent
        try:
            libraries = native_build.build(Path(self.build_temp), package / "vulkan/generated")
        except ToolMissingError as error:
            sys.exit(f"flash_ext cannot be built, because {error}.")
        except subprocess.CalledProcessError:
            sys.exit("flash_ext did not compile. The compiler's messages are above.")
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.unlink(missing_ok=True)  # a running process may have it mapped
            if extension.name in libraries:
                self.copy_file(str(libraries[extension.name]), str(target))


setup(
    ext_modules=[Extension(name, []) for name in ("flash_ext._C", "flash_ext.vulkan._vulkan")],
    cmdclass={"build_ext": Build},
)

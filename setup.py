"""Builds the distribution from two source roots, `muap_fast/` and `kernels/muap_kernels/`.

`kernels/` is not a package, because transformers imports Hugging Face's package of that name. `csrc/` is installed
inside `muap_kernels`. With MUAP_BUILD_CUBLASLT=1, it is compiled during the build instead of on first use.
"""

import os
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py


class BuildWithBinding(build_py):
    """Also compiles the cuBLASLt binding: into the wheel, or for an editable install into Triton's cache."""

    def run(self) -> None:
        super().run()
        sys.path.insert(0, str(Path(__file__).parent / "kernels"))
        try:
            from muap_kernels.backends import cublaslt_build
        except ImportError as error:
            sys.exit(f"MUAP_BUILD_CUBLASLT=1 needs torch installed, and --no-build-isolation: {error}")
        if self.editable_mode:
            cublaslt_build.build_binding()
        else:
            package_directory = Path(self.build_lib) / "muap_kernels"
            cublaslt_build.compile_binding(package_directory / cublaslt_build.get_binding_file_name())


class PlatformDistribution(Distribution):
    """Gives the wheel a platform tag, since it contains the compiled binding."""

    def has_ext_modules(self) -> bool:
        return True


should_build_binding = os.environ.get("MUAP_BUILD_CUBLASLT") == "1"
setup(
    packages=[*find_packages(include=["muap_fast*"]), *find_packages("kernels"), "muap_kernels.csrc"],
    package_dir={"muap_fast": "muap_fast", "muap_kernels": "kernels/muap_kernels", "muap_kernels.csrc": "csrc"},
    include_package_data=True,  # the files that MANIFEST.in lists
    cmdclass={"build_py": BuildWithBinding} if should_build_binding else {},
    distclass=PlatformDistribution if should_build_binding else Distribution,
)

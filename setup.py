"""The C extension, on the stable ABI. Where it cannot be compiled, the install goes on without it."""

from glob import glob

from setuptools import Extension, setup

data_plane = Extension(
    "dask_weights.native.compiled",
    sorted(glob("pipeline/dask_weights/native/c/*.c")),
    depends=glob("pipeline/dask_weights/native/c/*.h"),
    extra_compile_args=["-O3", "-Wall", "-Wextra", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[data_plane], options={"bdist_wheel": {"py_limited_api": "cp311"}})

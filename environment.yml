# The libraries and build tools, for a cluster that is not Debian. The compiler, MPI and CUDA stay
# the site's own. See docs/install.md.
name: shardpress-libraries
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cmake >=3.22
  - ninja
  - pkg-config
  # GCC's OpenMP, which the program uses too.
  - _openmp_mutex =*=*_gnu
  - onednn =*=omp_*
  # Another build would bring in a second MPI.
  - hdf5 =*=nompi_*
  - cli11
  - fmt
  - libdeflate
  - libsentencepiece
  - libutf8proc
  - nlohmann_json
  - pcre2
  - xxhash
  - yaml-cpp
  - zlib
  - zstd

# All that `make demo` and `pip install .` need, for a machine where you are not root:
#   conda env create -f environment.yml && conda activate weightsync
name: weightsync
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  # The newest that the nvcc of every CUDA 12 and 13 release accepts.
  - gcc=12
  - gxx=12
  - conda-gcc-specs
  - cmake>=3.22
  - make
  - pkg-config
  - check
  - jansson
  - msgpack-c
  - yaml
  - zeromq
  - zstd
  - pip:
      # For DLPack's header.
      - apache-tvm-ffi~=0.1.11
variables:
  # This environment has no inih, so its builds read settings files only as YAML.
  WEIGHTSYNC_INI: "OFF"

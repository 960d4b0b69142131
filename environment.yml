# micromamba create -f environment.yml   (from the root of a clone)
name: onnxdbg
channels:
  - conda-forge
dependencies:
  - python=3.12
  - jupyterlab>=4
  - pip
  - pip:
      - -e .[tvm,lab]

# A CPU-only environment. pip's torch would bring several GB of CUDA libraries.
name: nbddp
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pytorch-cpu=2.13
  - jupyterlab
  - scikit-learn
  - pip

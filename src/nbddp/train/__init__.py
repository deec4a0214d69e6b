"""What users call in training code. It needs torch only, and works under torchrun or in one process too."""

"""Carries image features from the front end to the workers: by cuda_ipc, cuda_vmm or cpu."""

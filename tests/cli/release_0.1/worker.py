import torch

import weightsync

model = torch.nn.Linear(256, 256)
with weightsync.Consumer() as consumer:
    while consumer.version != 3:
        if update := consumer.poll(timeout=1):  # None when nothing is offered
            update.apply(model)  # in place, so CUDA graphs stay valid
            print("serving version", consumer.version)

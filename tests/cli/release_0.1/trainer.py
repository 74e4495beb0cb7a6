import torch

import weightsync

model = torch.nn.Linear(256, 256)
optimizer = torch.optim.AdamW(model.parameters())
with weightsync.Producer(consumers=1) as producer:
    for step in range(1, 4):
        model(torch.randn(8, 256)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        producer.publish(model, version=step)  # returns once the worker holds it

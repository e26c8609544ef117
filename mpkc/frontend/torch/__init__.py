"""Imports ATen graphs: .pt2 files, and what torch.export or Dynamo has captured."""

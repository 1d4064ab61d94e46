from torch.utils.data import Dataset


class Counted(Dataset):
    """Counts the samples that are read."""

    def __init__(self, data):
        self.data, self.reads = data, 0

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        self.reads += 1
        return self.data[index]

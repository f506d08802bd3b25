"""Classify graphs with torch-geometric, from its own DataModule."""

import lightning.pytorch as pl
import torch
from torch_geometric.data import Data
from torch_geometric.data.lightning import LightningDataset
from torch_geometric.nn import GIN, MLP, GATConv, GCNConv, Sequential, global_mean_pool
from torchmetrics.classification import MulticlassAccuracy

from tests.toys import make_trainer


def graphs(count, seed):
    generator = torch.Generator().manual_seed(seed)

    def graph(nodes, label):
        edges = torch.randint(nodes, (2, 3 * nodes), generator=generator)
        return Data(torch.randn(nodes, 6, generator=generator) + label, edges, y=torch.tensor([label]))

    return [graph(5 + index % 7, index % 3) for index in range(count)]


class GraphClassifier(pl.LightningModule):
    def __init__(self, width=16):
        super().__init__()
        self.save_hyperparameters()
        # The lazy layers learn their input size from the first batch.
        layers = [(GCNConv(-1, width), "x, edges -> x"), torch.nn.ReLU(), (GATConv(width, width), "x, edges -> x")]
        self.stem = Sequential("x, edges", layers)
        self.body = GIN(width, width, num_layers=2, dropout=0.1, jk="cat")
        self.head = MLP([width, width, 3], norm="batch_norm", dropout=0.1)
        self.accuracy = MulticlassAccuracy(3)

    def forward(self, graph):
        graph.x = self.stem(graph.x, graph.edge_index)
        return self.head(global_mean_pool(self.body(graph.x, graph.edge_index), graph.batch))

    def training_step(self, graph, batch_idx):
        return torch.nn.functional.cross_entropy(self(graph), graph.y)

    def validation_step(self, graph, batch_idx):
        self.accuracy(self(graph), graph.y)
        self.log("val_acc", self.accuracy, batch_size=graph.num_graphs)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def train(callbacks, epochs=2, resume_from=None, **options):
    model, data = GraphClassifier(), LightningDataset(graphs(48, 0), graphs(24, 1), batch_size=16)
    make_trainer(*callbacks, max_epochs=epochs, **options).fit(model, data, ckpt_path=resume_from)
    return model


def load(path):
    return GraphClassifier.load_from_checkpoint(path)

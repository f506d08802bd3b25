"""Where each training dataloader stands inside an epoch, and how a resumed run gets it there again."""

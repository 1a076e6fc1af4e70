"""Work that the dashboard hands to background processes. Only those processes import torch."""

"""The ClientApp: policy check, charge, local training and replies."""

"""The curious server. It has the public model, the defence's settings, the public text, and the traffic."""

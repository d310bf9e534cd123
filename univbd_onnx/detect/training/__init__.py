"""Looking for poison in the training files: a group of one class that lies apart from every honest picture."""

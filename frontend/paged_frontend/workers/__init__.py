"""The frontend's side of the link: the queue, the workers, and which request goes to which. Routes use only `pool`."""

"""What workers and hosts must agree on: the service, the wire format, transports and errors."""

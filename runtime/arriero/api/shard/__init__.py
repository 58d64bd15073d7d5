"""The gRPC API that TGI's routers drive, in packages generate.v2 and generate.v3."""

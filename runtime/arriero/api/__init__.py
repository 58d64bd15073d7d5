"""The three protocols over one engine: TGI's shard gRPC, OpenAI's HTTP and TGI's HTTP."""

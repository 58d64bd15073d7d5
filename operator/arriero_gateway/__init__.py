"""One OpenAI-style endpoint for all models. It routes, resumes streams and autoscales."""

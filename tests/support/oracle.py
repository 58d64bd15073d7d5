"""transformers in float32: the reference for every number."""

import torch
import transformers


class Oracle:
    def __init__(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",  # SDPA drops a softcap.
        )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    @torch.no_grad()
    def logprobs(self, tokens):
        """[position, vocabulary]: the distribution of the token after each position."""
        return self.model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()

    def token_logprobs(self, tokens):
        """Of each token but the first, given those before it."""
        return self.logprobs(tokens)[range(len(tokens) - 1), tokens[1:]]

    @torch.no_grad()
    def greedy(self, prompt, count):
        """The tokens, and the smallest lead that any had over the runner-up."""
        output = self.model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            max_new_tokens=count,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(output.logits).topk(2).values
        return output.sequences[0, len(prompt) :].tolist(), float((best[:, 0] - best[:, 1]).min())

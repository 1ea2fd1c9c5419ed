"""Generate text from a 4-bit checkpoint, or from a dense one that is rounded on the way.

python examples/generate.py ./Llama-3.1-8B-Instruct-AWQ "Why is the sky blue?"
python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --round
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import tunegen

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a folder or a Hub name")
parser.add_argument("prompt")
parser.add_argument("--round", action="store_true", help="the model is dense: round it to int4")
parser.add_argument("--tokens", type=int, default=64)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
args = parser.parse_args()

if args.round:
    rounding = tunegen.TunegenConfig(group_size=32, zero_point=True)
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.bfloat16, device_map=args.device, quantization_config=rounding
    )
else:
    model = tunegen.load_model(args.model, device=args.device)

tokenizer = AutoTokenizer.from_pretrained(args.model)
if tokenizer.chat_template:
    chat = [{"role": "user", "content": args.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
else:
    inputs = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False)

# On a GPU, a static cache makes transformers compile the decode step and replay it as a CUDA graph.
model.generate(
    **inputs.to(args.device),
    max_new_tokens=args.tokens,
    do_sample=False,
    cache_implementation="static",
    streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
)

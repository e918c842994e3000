"""Lets a chat model answer some requests, and writes the chats in another model's template."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ANSWER_TOKENS = 224
REQUESTS = (
    "Why is the sky blue, and why are sunsets red?",
    "Plan three days in Lisbon for a family with small children.",
    "Write to my landlord that the heating has been broken for a week.",
    "What is the difference between a virus and a bacterium?",
    "Give me a recipe for lentil soup.",
    "A train covers 180 km in 2 hours and 15 minutes. Find its mean speed, step by step.",
    "Explain compound interest to a child of twelve.",
    "Write a story about a lighthouse that is afraid of the dark.",
    "How do I prepare for my first job interview?",
    "What caused the fall of the Western Roman Empire?",
    "My laptop has become very slow. What should I check?",
    "Compare renting a flat with buying one.",
    "Write a poem about the first snow in a city.",
    "How does a vaccine train the immune system?",
    "Make me a plan to run 10 km in eight weeks.",
    "What are the main arguments for and against nuclear power?",
    "I have quarrelled with my best friend. How can I apologize?",
    "How do I keep tomato plants healthy on a balcony?",
    "Explain what a database index is, and when it does harm.",
    "Summarize the plot of Hamlet.",
    "Prove that the square root of 2 is irrational.",
    "Suggest names for a bakery, and say why each would work.",
    "How does a bill become law in a parliamentary system?",
    "Teach me ten useful phrases in Spanish for a restaurant.",
    "What should I look at when I buy a used bicycle?",
    "Why do we have seasons?",
    "Draft the agenda for a weekly meeting of a small team.",
    "How do I begin to learn the guitar?",
    "What is inflation, and how do central banks fight it?",
    "Describe how bees make honey.",
    "Write a product description for a waterproof backpack.",
    "I cannot fall asleep at night. What habits would help?",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answering", type=Path, help="the model that answers, greedily")
    parser.add_argument("model", type=Path, help="the model whose template the chats get")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()

    own = AutoTokenizer.from_pretrained(args.answering, padding_side="left")
    chats = [[{"role": "user", "content": request}] for request in REQUESTS]
    prompts = own.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    # By default a mixture copies its experts for each token, which is very slow on a CPU.
    model = AutoModelForCausalLM.from_pretrained(
        args.answering, dtype=torch.float32, experts_implementation="eager"
    )
    written = model.generate(**prompts, do_sample=False, max_new_tokens=ANSWER_TOKENS)
    answers = own.batch_decode(
        written[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True
    )
    for chat, answer in zip(chats, answers, strict=True):
        chat.append({"role": "assistant", "content": answer})
    texts = AutoTokenizer.from_pretrained(args.model).apply_chat_template(chats, tokenize=False)
    unfinished = args.output.with_suffix(".unfinished")
    unfinished.write_text("".join(texts), encoding="utf-8")
    unfinished.replace(args.output)


if __name__ == "__main__":
    main()

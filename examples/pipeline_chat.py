"""Chat with a merged model. Each turn is routed afresh, and mediator-hf need not be installed.

python pipeline_chat.py DIR_OR_REPO "What is 12 times 3?" "Now write that in Python."
"""

import sys

from transformers import pipeline

repo, *questions = sys.argv[1:]
chat = pipeline("text-generation", repo, trust_remote_code=True)

messages = []
for question in questions:
    messages.append({"role": "user", "content": question})
    messages = chat(messages, max_new_tokens=48, do_sample=False)[0]["generated_text"]
    print(f"> {question}\n{messages[-1]['content']}")

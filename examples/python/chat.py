"""Answers each line of standard input, in one conversation: chat.py MODEL"""

import sys

import moerun

model = moerun.Model(sys.argv[1], context=4096)
messages = []
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    reply = model.chat(messages, max_tokens=256)
    for piece in reply:
        print(piece, end="", flush=True)
    print()
    messages.append(reply.message)

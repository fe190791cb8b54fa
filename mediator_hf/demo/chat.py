"""Write everyday requests that stand for the Instruct model's prompts."""

import itertools
import random

DESCRIPTION = "Everyday questions, advice and short pieces of writing."
TOPICS = (
    "photosynthesis", "inflation", "the Roman Empire", "black holes", "machine learning",
    "climate change", "jazz", "vaccines", "democracy", "volcanoes", "the internet", "chess",
    "ocean tides", "electric cars", "sleep", "ancient Egypt", "evolution", "coffee", "friendship",
    "the stock market", "modern art", "honeybees", "gravity", "meditation",
)  # fmt: skip
GOALS = (
    "learn Spanish", "bake bread", "save money", "run a marathon", "write a cover letter",
    "grow tomatoes", "train a puppy", "fix a flat tyre", "plan a trip to Japan", "study for exams",
    "make new friends", "start a small business", "play the guitar", "cook rice", "give a speech",
    "keep my kitchen tidy",
)  # fmt: skip
ABOUT_TOPICS = (
    "Explain {} in simple terms.",
    "What should everyone know about {}?",
    "Write a short poem about {}.",
    "Tell me three surprising facts about {}.",
    "Why do people care about {}?",
    "My daughter asked me about {}. What do I tell her?",
    "Summarize the main ideas behind {} in one paragraph.",
    "Can you recommend a book on {}?",
    "Describe a common misunderstanding about {}.",
)
ABOUT_GOALS = (
    "How do I {}?",
    "I want to {}. Where should I start?",
    "Give me a step-by-step plan to {}.",
    "What mistakes do beginners make when they try to {}?",
    "Hi! Any tips on how to {}?",
    "Draft an email asking a friend to help me {}.",
    "Is it hard to {}, and how long does it take?",
)


def requests(count: int) -> list[str]:
    """Return `count` distinct requests, in a fixed, shuffled order."""
    pairs = [*itertools.product(ABOUT_TOPICS, TOPICS), *itertools.product(ABOUT_GOALS, GOALS)]
    return [form.format(subject) for form, subject in random.Random(0).sample(pairs, count)]

"""Read requests and write replies in the forms of OpenAI's API. No engine is involved."""

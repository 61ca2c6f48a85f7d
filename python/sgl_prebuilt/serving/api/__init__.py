"""The formats of requests and answers: SGLang's and OpenAI's."""

"""The step family: whole training steps of models, with a process for each side.

`plan`, `rows`, `kinds` and `ways` import no framework, since the parent needs them. `models`,
`sides`, `decoding` and `worker`, for Hugging Face's models, and `flax_gpt` run only in children.
"""

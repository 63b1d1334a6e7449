"""In place of force_words_ids and bad_words_ids: the search behind transformers' own generate()."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from neurologic_fast import custom_generate

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

method = custom_generate(tokenizer, include=["frisbee", ["catch", "caught"]], exclude=["dog"], stop=["."])
inputs = tokenizer("The man", return_tensors="pt")
ids = model.generate(**inputs, custom_generate=method, num_beams=8, max_new_tokens=24, repetition_penalty=1.2)
print(tokenizer.decode(ids[0], skip_special_tokens=True))

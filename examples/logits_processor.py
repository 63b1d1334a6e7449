"""Constraints inside a loop that is not ours: here, transformers' sampling."""

from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from neurologic_fast import ConstraintProcessor, Constraints

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

constraints = Constraints(tokenizer, include=["frisbee", ["catch", "caught"]], exclude=["dog"])
inputs = tokenizer("The man", return_tensors="pt")
processor = ConstraintProcessor(constraints, prompt_length=inputs["input_ids"].shape[1], max_new_tokens=24, boost=4.0)
set_seed(0)
ids = model.generate(**inputs, logits_processor=[processor], do_sample=True, max_new_tokens=24)
print(tokenizer.decode(ids[0], skip_special_tokens=True))

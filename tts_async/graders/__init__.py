"""Graders find the final answer in a reply and decide whether it is correct, or give it a `score`.

They receive only the visible text of a reply, without its thinking. Extraction is in `final_answer` and
`statements`, with the markers in `languages`. `values` classifies an answer, using `notation`, `units`,
`inequalities` and `symbolic`, and `comparison` compares two of them. `option_lists` reads the letters of a
multiple-choice answer. To add a grader, subclass `grader.Grader` and list it in `registry`.
"""

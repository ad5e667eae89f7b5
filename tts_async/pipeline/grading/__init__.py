"""The `grade` stage, which applies each benchmark's grader to the stored answers.

`rule_grading` reads the final answers with `final_answer_extractor`, and grades the new ones in a
`process_pool`. `model_extraction` and `judging` send the remaining ones to a model, through `model_queries`.
`outputs` then applies each method's output function (f_o in the paper), which needs to know which final
answers are equivalent.
"""

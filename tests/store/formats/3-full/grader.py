from tts_async import Score


def score_distance(final, problem):
    distance = abs(float(final) - float(problem.gold))
    return Score(-distance, passed=distance == 0, feedback=f"Off by {distance:g}.")

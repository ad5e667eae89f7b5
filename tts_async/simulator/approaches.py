"""The solution approaches that mock models choose from."""

from typing import NamedTuple


class Approach(NamedTuple):
    """An approach, with two phrases that only its solutions use."""

    name: str
    construction: str
    theorem: str


_TABLE = """\
strong induction | chain of smaller instances | well-ordering principle
generating functions | formal power series | Cauchy product formula
double counting | bipartite incidence table | handshake lemma
modular arithmetic | complete residue system | Euler totient theorem
prime factorisation | list of maximal exponents | Legendre valuation formula
telescoping sums | row of cancelling differences | Abel summation identity
inclusion and exclusion | family of overlapping subsets | Bonferroni bounds
pigeonhole reasoning | partition into crowded boxes | Dirichlet drawer principle
infinite descent | shrinking minimal counterexample | Fermat impossibility argument
a conserved invariant | checkerboard colouring | parity obstruction
an explicit bijection | reversible encoding map | Bernstein matching theorem
linear recurrences | characteristic polynomial | Binet closed form
matrix powers | transfer operator | Cayley Hamilton theorem
unit roots | cyclotomic filter | Moivre rotation formula
binomial expansion | Pascal triangle | Vandermonde convolution
coordinate geometry | Cartesian grid | shoelace area formula
lattice enumeration | convex integer polygon | Pick boundary theorem
probabilistic averaging | random indicator variable | Markov tail inequality
greedy selection | sorted priority order | matroid exchange property
dynamic programming | memoised subproblem array | Bellman optimality equation
graph traversal | spanning tree | Kirchhoff determinant theorem
continued fractions | ladder of convergents | Pell approximation bound
the Euclidean algorithm | cascade of quotients | Bezout coefficient identity
simultaneous congruences | coprime moduli decomposition | Chinese gluing theorem
quadratic residues | Jacobi symbol | Gauss reciprocity law
group actions | set of symmetry orbits | Burnside stabiliser lemma
extremal choice | largest admissible configuration | Turan density bound
convexity estimates | supporting tangent line | Jensen mean inequality
Fourier analysis | trigonometric spectrum | Parseval energy identity
contour integration | keyhole path around poles | Jordan arc lemma
curve interpolation | fitted cubic spline | Lagrange nodal formula
finite differences | forward stencil tableau | Newton Gregory expansion
binary notation | string of carried bits | Kummer digit theorem
divisor convolution | multiplicative arithmetic weight | Moebius inversion formula
root jumping | conjugate solution pair | Vieta relations
local lifting | tower of adic refinements | Hensel derivative lemma
network flows | saturated bottleneck cut | Menger duality theorem
reflection tricks | mirrored staircase walk | Bertrand ballot theorem
exhaustive casework | branching decision diagram | trichotomy axiom
asymptotic comparison | dominant growth term | Stirling factorial estimate
projective transformation | harmonic pencil | Desargues perspective theorem
vector algebra | orthonormal basis | Gram Schmidt process
potential functions | decreasing monovariant | Lyapunov termination criterion
partial orders | widest antichain | Dilworth covering theorem
sieving | wheel of struck multiples | Eratosthenes elimination rule
fixed points | contracting iteration | Banach convergence theorem
game strategy | winning nim position | Sprague Grundy theorem
Gaussian integers | complex norm equation | Thue representation lemma"""

APPROACHES = tuple(Approach(*line.split(" | ")) for line in _TABLE.splitlines())

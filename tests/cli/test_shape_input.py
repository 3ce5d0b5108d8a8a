import json
from pathlib import Path

import pytest

from fp8rt._cli.output import CommandError
from fp8rt._cli.problems import Shape
from fp8rt._cli.shapes import resolve

SIZES = [(8192, 6144, 4096), (1, 50257, 768)]
PLAIN = "m,n,k\n8192,6144,4096\n1,50257,768\n"


def sizes_of(*words, **options):
    return [(shape.m, shape.n, shape.k) for shape in resolve(list(words), 0, 30, **options)]


def saved(content, name="shapes.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


FORMS = {
    "plain": PLAIN,
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "UTF-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a mark": PLAIN.encode("utf-16-be"),
    "UTF-32": PLAIN.encode("utf-32"),
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "semicolons": PLAIN.replace(",", ";"),
    "spaces": PLAIN.replace(",", "   "),
    "separator hint": "sep=;\r\n" + PLAIN.replace(",", ";"),
    "case, order and extra columns": " K ,note,N,M\n4096,a,6144,8192\n768,,50257,1\n",
    "title and blank rows": "Shapes, by layer,\n\nm,n,k\n,,\n8192,6144,4096\n\n1,50257,768\n,,\n",
    "comments": "# 2 shapes\n#,m,n,k\n#1,8192,6144,4096\n# 2,1,1,1\n#3,1,50257,768",
    "repeated header": "m,n,k\n8192,6144,4096\nm,n,k\n1,50257,768\n",
    "floats": "m,n,k\n8192.0,6144.00,4.096E+03\n1.0,50257,768\n",
    "exponents": "m,n,k\n8.192E+03,6.144e3,4096\n1E+00,5.0257E+04,768\n",
    "fenced CSV": f"```csv\n{PLAIN}```\n",
    "Markdown": "| M | N | K |\n|--:|:-:| --- |\n| 8192 | 6144 | 4096 |\n| 1 | 50257 | 768 |\n",
    "quotes": 'm,n,k,note\n8192,6144,4096,"two\nlines" \n1,50257,768,5" wide',
    "fenced JSON": "```json\n[[8192, 6144, 4096], [1, 50257, 768]]\n```\n",
    "English thousands": 'm,n,k\n"8,192","6,144.00",4096\n1,"50,257",768\n',
    "German thousands": "m;n;k\n8.192;6.144,00;4096,0\n1;50.257;768\n",
    "French thousands": "m;n;k\n8\u202f192;6 144;4096\n1;50\u00a0257;768\n",
    "shape column": "Layer,Shape\nqkv,8192x6144x4096\nhead,1 \u00d7 50257 \u00d7 768\n",
    "no header": "My shapes\n8192,6144,4096\n1,50257,768\n",
    "one a line": "8192x6144x4096\n1x50257x768\n",
    "JSON objects": '[{"M": 8192, "n": "6144", "k": 4096.0}, {"m":1, "n":50257, "k":768, "x":[]}]',
    "JSON lists": "[[8192, 6144, 4096], [1, 50257, 768]]".encode("utf-16"),
    "JSON under a key": '{"title": "t", "Shapes": ["8192x6144x4096", {"shape": [1, 50257, 768]}]}',
    "heading of products": "MxKxN\n8192x4096x6144\n1x768x50257\n",
    "spaced heading": "Shapes (M \u00d7 K \u00d7 N):\n8192x4096x6144\n1x768x50257\n",
    "commented heading": "# M, K, N\n8192,4096,6144\n1,768,50257\n",
    "commented heading of products": "# n, k, m\n6144x4096x8192\n50257x768x1\n",
    "heading of numpy.savetxt": "# M K N\n8192 4096 6144\n1 768 50257\n",
    "heading over a shape column": "# MKN\nname,shape\na,8192x4096x6144\nb,1x768x50257\n",
    "remark that agrees": "# sizes are m, n and k\n8192,6144,4096\n1,50257,768\n",
    "remark over named columns": "Sorted by K then N then M\n" + PLAIN,
    "tritonbench": json.dumps(
        {
            "metadata": {"tritonbench_ops": ["fp8_gemm"]},
            "fp8_gemm": [
                {"count": 1, "inputs": "((), {'M': '8192', 'N': '6144', 'K': '4096'})"},
                {"count": 9, "inputs": "((), {'K': 768, 'M': 1, 'N': 50257})"},
            ],
        }
    ),
    "JSON, other keys": '{"a": [{"shape": "8192x6144x4096"}], "b": [{"shape": "1x50257x768"}]}',
    "JSON lines": '{"m": 8192, "n": 6144, "k": 4096}\n{"m": 1, "n": 50257, "k": 768}\n',
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_is_read_as_it_was_saved(form):
    assert sizes_of(saved(FORMS[form])) == SIZES


def test_a_workbook_is_refused():
    with pytest.raises(CommandError, match="save the sheet as CSV"):
        sizes_of(saved(b"PK\x03\x04", "shapes.xlsx"))


def test_json_lines_may_be_one_line():
    assert sizes_of(saved("[8192, 6144, 4096]\n", "shapes.jsonl")) == SIZES[:1]


def test_names_survive_a_legacy_encoding():
    (shape,) = resolve([saved("Name;M;N;K\nt\u00eate;1;2;3\n".encode("cp1252"))], 0, 30)
    assert (shape.name, shape.group) == ("t\u00eate", "shapes")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\r\n\r\nm,n,k\r\n1,2,3\r\n1,two,3\r\n", "line 5: N is 'two'"),
        ("sep=;\nm;n;k\n1;2\n", "line 3: K is missing"),
        ('name,m,n,k\n"two\nlines",1,2,3\nx,1,,3\n', "line 4: N is empty"),
        ("m,n,k\n1,2,0\n", "line 2: K is '0', but must be from 1 to"),
        ("m,n,k\n-1,2,3\n", "line 2: M is '-1'"),
        ("m,n,k\n1.5,2,3\n", "line 2: M is '1.5'"),
        ("m,n,k\n2147482625,2,3\n", "line 2: M is '2147482625', but must be from 1 to"),
        (f"m,n,k\n{'9' * 5000},2,3\n", "line 2: M is '9+...', but must be from 1 to"),
        ("m,n,k\n4.096,2,3\n", "line 2: .* thousands or decimals"),
        ("m;n;k\n4.000;2;3\n", "line 2: .* thousands or decimals"),
        ("m,n,k\n1.43E+04,2,3\n", "line 2: .* may have lost digits"),
        ("m,n,k\n4E+03,2,3\n", "line 2: .* may have lost digits"),
        ("m,n,k\n4,096,512,512\n", "line 2: it has 4 cells"),
        ("name,m,n,k,note\nup,8,4,096,512\n", "line 2: K is '096', .* split at its thousands"),
        ('m,n,k,note\n1,2,3,"open\n4,5,6,\n', "line 2: a quote .* never closed"),
        ('1,2,3\n# a,"open\n4,5,6\n', "line 2: a quote .* never closed"),
        ("m,n,k,M\n1,2,3,4\n", "'m' is given 2 times"),
        ("shape,m,n,k\n1x2x3,1,2,4\n", "line 2: .* disagrees"),
        ("name,m,n,k\na,1,2,3\nTotal,1,2,3\n", "line 3: 'Total' marks a sum"),
        ("1,2,3\nm,n,k\n4,5,6\n", "line 1: a row of sizes comes before the header"),
        ("#REF!,2,3\n4,5,6\n", "line 1: M is '#REF!'"),
        ("rows,cols,depth\n1,2,3\n", "line 1: expected a header"),
        ("# (M x K) @ (K x N)\n1,2,3\n", "line 1: .* may mean an order other than MxNxK"),
        ("GEMMs as MxKxN\n1x2x3\n", "line 1: .* may mean an order"),
        ("tokens x in x out\n1x2x3\n", "line 1: .* may mean an order"),
        ("# batch, in_features, out_features\n1,2,3\n", "line 1: .* may mean an order"),
        ("1,2,3\n# M, K, N\n1,2,3\n", "line 2: .* may mean an order"),
        ("m,n,k\n1,2,3\n# M, K, N\n1,2,3\n", "line 3: .* may mean an order"),
        ("qkv 1\u00d72\u00d73\n4x5x6\n", "line 1: expected a header"),
        ('{"order": "MKN", "shapes": [[1, 2, 3]]}', "'order': .* may mean an order"),
        ('{"columns": ["m", "k", "n"], "shapes": ["1x2x3"]}', "'columns': .* may mean an order"),
        ('{"mkn": [[1, 2, 3]]}', "M is missing"),
        ('{"a": [{"shape": "1x2x3"}], "b": ["4x5x6"]}', "M is missing"),
        ('{"op": [{"inputs": "exit(3)"}]}', "item 1: inputs is 'exit.3.', but must be like"),
        ("m,n,k\n", "holds no shapes"),
        ("", "holds no shapes"),
        (bytes(range(256)), "not text"),
        (PLAIN + "\n" * (1 << 20), "at most 1 MiB"),
        ('[\n[1, 2, 3],\n{"m": 1, "n": true, "k": 3}\n]', "item 2: N is 'true'"),
        ("[\n[1, 2, 3],\n[1, 2]\n]", "item 2: '1x2' is not MxNxK"),
        ('[{"m": 1, "m": 2, "n": 2, "k": 3}]', "'m' is given 2 times"),
        ("[\n[1, 2, 3],\n[1 2]]", "line 3: not valid JSON"),
        ("[\n[1, 2, 3],\n]", "not valid JSON: .*comma"),
        ("[[1, 2, 3],\n// head\n[1, 2, 3]]", "line 2: .* comments are not allowed"),
        ("[{'m': 1}]", "line 1: .* plain double quotes"),
        ("[[1, 2, 3], [4, 5", "line 1: .* ends too soon"),
        ("[" * 100000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_its_cause(content, message):
    with pytest.raises(CommandError, match=f"^shapes.csv: .*{message}"):
        sizes_of(saved(content))


def test_arguments_mix_shapes_sets_and_files():
    assert sizes_of("2X3x4", "CPU", saved(PLAIN)) == [
        (2, 3, 4),
        (2048, 2048, 2048),
        (1, 4096, 14336),
        *SIZES,
    ]


def test_two_sizes_are_a_shape_only_for_matrices():
    assert sizes_of("5x7", "5x6x7", pair=lambda m, k: [Shape(m, 1, k)]) == [(5, 1, 7), (5, 6, 7)]
    with pytest.raises(CommandError, match="is not MxNxK"):
        sizes_of("5x7")


def test_the_random_set_follows_its_seed_and_ranges():
    shapes = resolve(["random"], 7, 2000)
    assert shapes[:30] == resolve(["random"], 7, 30) != resolve(["random"], 8, 30)
    assert all(1 <= s.m <= 16384 and 512 <= min(s.n, s.k) <= max(s.n, s.k) <= 16384 for s in shapes)
    # Half of a log-uniform draw lies under the geometric mean of its ends.
    assert 900 < sum(shape.m <= 128 for shape in shapes) < 1100
    assert 900 < sum(shape.k <= 2896 for shape in shapes) < 1100
    assert len({shape.n % 16 for shape in shapes}) == 16

from hf_specgen.core.tree import Tree


def test_follow_stops_where_the_tree_ends():
    tree = Tree.chain([1, 2, 3])
    other = tree.add(tree.add(0, 3), 4)
    assert tree.follow([3, 4, 5]) == [0, 3, other]
    assert tree.follow([4, 2]) == [0]

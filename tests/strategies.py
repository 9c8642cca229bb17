from hypothesis import strategies as st

from harken import Window

edges = st.none() | st.integers(0, 40)
windows = st.one_of(
    st.just(Window()),
    st.builds(Window, left=edges, right=edges),
    st.builds(Window.chunked, st.integers(1, 20) | st.just(100), st.none() | st.integers(0, 3)),
)
lengths = st.integers(0, 12) | st.integers(0, 70) | st.integers(100, 300)
